"""GPT-2 in plain JAX, with the weights and the tokenizer of a Hugging Face model."""

import json
import pathlib
from typing import NamedTuple

import huggingface_hub
import jax
import jax.numpy as jnp
import safetensors.flax
import tokenizers

import optx

FILES = ["config.json", "model.safetensors", "tokenizer.json"]
# The settings that `logits` takes for granted, each with its default first.
ARCHITECTURE = {
    "activation_function": ("gelu_new", "gelu_fast", "gelu_pytorch_tanh"),
    "add_cross_attention": (False,),
    "scale_attn_by_inverse_layer_idx": (False,),
    "scale_attn_weights": (True,),
    "tie_word_embeddings": (True,),
}


class Config(NamedTuple):
    n_layer: int
    n_head: int
    n_positions: int
    layer_norm_epsilon: float


def find(model):
    """The folder of that name, or else a download from the hub."""
    folder = pathlib.Path(model)
    if not folder.is_dir():
        try:
            folder = pathlib.Path(huggingface_hub.snapshot_download(model, allow_patterns=FILES))
        except (OSError, ValueError) as error:
            raise SystemExit(
                f"{model} is not a folder, and the Hugging Face hub did not supply it: "
                f"{str(error).splitlines()[0]}"
            ) from None
    if missing := [name for name in FILES if not (folder / name).is_file()]:
        raise SystemExit(f"{model} has no {missing[0]}. A GPT-2 model needs {', '.join(FILES)}.")
    return folder


def load(model, dtype):
    """The configuration, the parameters with the layers stacked under "h", and the tokenizer."""
    folder = find(model)
    config = json.loads((folder / "config.json").read_text())
    if config.get("model_type") != "gpt2":
        raise SystemExit(f"{model} is a {config.get('model_type')} model. This example runs GPT-2.")
    for name, usual in ARCHITECTURE.items():
        if config.get(name, usual[0]) not in usual:
            raise SystemExit(
                f"{model} has {name}={config[name]!r}. This example needs {usual[0]!r}."
            )
    params = {
        name.removeprefix("transformer.").replace(".", "/"): weight.astype(dtype)
        for name, weight in safetensors.flax.load_file(folder / "model.safetensors").items()
        # The file also holds the causal masks, and may repeat the embedding as the output layer.
        if not name.endswith((".attn.bias", ".attn.masked_bias", "lm_head.weight"))
    }
    names = [name.removeprefix("h/0/") for name in params if name.startswith("h/0/")]
    layers = range(config["n_layer"])
    params["h"] = {name: jnp.stack([params.pop(f"h/{i}/{name}") for i in layers]) for name in names}
    tokenizer = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json")).compile()
    return Config(*(config[name] for name in Config._fields)), params, tokenizer


def logits(config, params, tokens, positions=slice(None)):
    """Scores for the token after each of `positions`. The arithmetic is in float32."""

    def dense(p, name, x):
        return x @ p[f"{name}/weight"] + p[f"{name}/bias"]

    def layer_norm(p, name, x):
        x = jax.nn.standardize(x, epsilon=config.layer_norm_epsilon)
        return x * p[f"{name}/weight"] + p[f"{name}/bias"]

    def attention(p, x):
        heads = dense(p, "attn/c_attn", x).reshape(*tokens.shape, 3 * config.n_head, -1)
        mixed = jax.nn.dot_product_attention(*jnp.split(heads, 3, axis=2), is_causal=True)
        return dense(p, "attn/c_proj", mixed.reshape(x.shape))

    def mlp(p, x):
        return dense(p, "mlp/c_proj", jax.nn.gelu(dense(p, "mlp/c_fc", x)))

    def widened(p):
        return jax.tree.map(lambda weight: weight.astype(jnp.float32), p)

    def block(x, layer):
        layer = widened(layer)  # one layer at a time, so that make_step can step it as it goes
        x += attention(layer, layer_norm(layer, "ln_1", x))
        return x + mlp(layer, layer_norm(layer, "ln_2", x)), None

    outer = widened({name: weight for name, weight in params.items() if name != "h"})
    x = outer["wte/weight"][tokens] + outer["wpe/weight"][: tokens.shape[1]]
    x, _ = optx.scan_layers(block, x, params["h"])
    return layer_norm(outer, "ln_f", x[:, positions]) @ outer["wte/weight"].T
