"""A typical Flax transformer, with `nn.scan`, `nn.remat` and dropout, for measuring memory."""

import flax.linen as nn
import jax
import jax.numpy as jnp

LAYERS, WIDTH, VOCABULARY, TOKENS = 16, 512, 4096, (2, 128)


class Block(nn.Module):
    @nn.compact
    def __call__(self, x, _):
        attend = nn.MultiHeadDotProductAttention(8)
        x += attend(nn.LayerNorm()(x), mask=nn.make_causal_mask(x[..., 0]))
        y = nn.Dense(WIDTH)(nn.gelu(nn.Dense(4 * WIDTH)(nn.LayerNorm()(x))))
        return x + nn.Dropout(0.1, deterministic=False)(y), None


class Transformer(nn.Module):
    @nn.compact
    def __call__(self, tokens):
        embed, rngs = nn.Embed(VOCABULARY, WIDTH), {"params": True, "dropout": True}
        blocks = nn.scan(nn.remat(Block), {"params": 0}, split_rngs=rngs, length=LAYERS)
        return embed.attend(nn.LayerNorm()(blocks()(embed(tokens), None)[0]))


def tokens():
    return jax.random.randint(jax.random.key(0), TOKENS, 0, VOCABULARY)


def init():
    return Transformer().init(jax.random.key(0), tokens())


def loss(params, tokens):
    logits = Transformer().apply(params, tokens, rngs={"dropout": jax.random.key(1)})
    chosen = jnp.take_along_axis(jax.nn.log_softmax(logits[:, :-1]), tokens[:, 1:, None], -1)
    return -chosen.mean()
