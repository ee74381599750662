"""Whole programs, as Optax's users write them. Each takes the module that it knows as `optax`."""

import flax.linen as nn
import jax
import jax.numpy as jnp
from flax import nnx
from flax.training import train_state

X = jax.random.normal(jax.random.key(0), (12, 8, 4))
LABELS = (X[..., 0] > X[..., 1]).astype(jnp.int32)


class Classifier(nn.Module):
    @nn.compact
    def __call__(self, x):
        return nn.Dense(2)(nn.tanh(nn.Dense(5)(x)))


def with_train_state(optax, tx, after_step=lambda state, loss: state):
    @jax.jit
    def train_step(state, x, labels):
        def loss(params):
            logits = state.apply_fn(params, x)
            return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()

        value, grads = jax.value_and_grad(loss)(state.params)
        return after_step(state.apply_gradients(grads=grads), value)

    params = Classifier().init(jax.random.key(1), X[0])
    state = train_state.TrainState.create(apply_fn=Classifier().apply, params=params, tx=tx)
    for step, (x, labels) in enumerate(zip(X, LABELS)):
        state = train_step(state, x * jnp.nan if step == 3 and is_guarded(state) else x, labels)
    return state


def is_guarded(state):
    return hasattr(state.opt_state, "notfinite_count")


def accumulating_under_a_guard(optax):
    rate = optax.warmup_cosine_decay_schedule(0.0, 0.1, 2, 10)
    decays = lambda params: jax.tree.map(lambda p: p.ndim > 1, params)  # noqa: E731
    inner = optax.chain(optax.clip_by_global_norm(0.5), optax.adamw(rate, mask=decays))
    state = with_train_state(optax, optax.apply_if_finite(optax.MultiSteps(inner, 2), 5))
    return state.params, state.opt_state.total_notfinite, state.opt_state.inner_state.gradient_step


def with_links_of_both_libraries(optax):
    tx = optax.chain(
        optax.zero_nans(),
        optax.scale_by_yogi(),
        optax.add_decayed_weights(0.01),
        optax.ema(0.5),
        optax.scale_by_learning_rate(0.05),
    )
    return with_train_state(optax, tx).params


def with_groups(optax):
    groups = {"Dense_0": optax.sgd(0.1, 0.9), "Dense_1": optax.contrib.adopt(0.01)}
    labels = {"params": {name: name for name in groups}}
    return with_train_state(optax, optax.multi_transform(groups, labels)).params


def halving_an_injected_rate(optax):
    def halve(state, loss):
        rate = optax.tree_utils.tree_get(state.opt_state, "learning_rate")
        return state.replace(opt_state=optax.tree.set(state.opt_state, learning_rate=rate / 2))

    tx = optax.chain(optax.clip(1.0), optax.inject_hyperparams(optax.adam)(0.1))
    state = with_train_state(optax, tx, halve)
    return state.params, optax.tree.get(state.opt_state, "learning_rate")


def restarting_the_count(optax):
    def restart(state, loss):
        count = optax.tree.get(state.opt_state, "count")
        return state.replace(opt_state=optax.tree_utils.tree_set(state.opt_state, count=count % 5))

    tx = optax.chain(optax.clip_by_global_norm(1.0), optax.scale_by_adam(), optax.scale(-0.01))
    state = with_train_state(optax, tx, restart)
    found = [optax.tree.get(state.opt_state, key, 0) for key in ("count", "mu", "learning_rate")]
    return state.params, found


def schedule_free(optax):
    state = with_train_state(optax, optax.contrib.schedule_free_adamw(0.05, warmup_steps=2))
    return optax.contrib.schedule_free_eval_params(state.opt_state, state.params)


def in_nnx(optax):
    model = nnx.Linear(4, 1, rngs=nnx.Rngs(0))
    rate = optax.schedules.linear_schedule(0.1, 0.0, -1)
    tx = optax.MultiSteps(optax.chain(optax.centralize(), optax.rmsprop(rate)), 3)
    optimizer = nnx.Optimizer(model, tx.gradient_transformation(), wrt=nnx.Param)
    takes_model = not hasattr(optimizer, "model")  # from Flax 0.11

    @nnx.jit
    def train_step(model, optimizer, x):
        grads = nnx.grad(lambda model: optax.losses.huber_loss(model(x), x[:, :1]).mean())(model)
        optimizer.update(*[model] * takes_model, grads)

    for x in X:
        train_step(model, optimizer, x)
    return model(X[0])


def with_a_link_of_its_own(optax):
    def update(updates, state, params=None):
        return optax.tree.scale(0.5, updates), state

    halve = optax.GradientTransformation(lambda params: optax.EmptyState(), update)
    adam = optax.adam(0.1)
    tx = optax.chain(adam._replace(update=adam[1]), halve)
    assert all(isinstance(x, optax.GradientTransformation) for x in (halve, tx, optax.yogi(0.1)))
    return with_train_state(optax, tx).params


ALL = [
    accumulating_under_a_guard,
    with_links_of_both_libraries,
    with_groups,
    halving_an_injected_rate,
    restarting_the_count,
    schedule_free,
    in_nnx,
    with_a_link_of_its_own,
]
