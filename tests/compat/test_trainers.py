"""The ways that public trainers build, shard, log and restore an optimizer, under both libraries.

Each trainer is a function of the library. It must give the same parameters and logs with either,
and again when it starts under Optax and resumes from a checkpoint under optx.
"""

import dataclasses
import functools

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from flax import nnx, serialization, struct
from flax.training.train_state import TrainState
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import optx
from tests.helpers import assert_close, random_tree

X = np.random.default_rng(0).standard_normal((8, 4)).astype(np.float32)
STEPS = 4


def error(outputs):
    return jnp.mean((outputs - X[:, ::-1]) ** 2)


def through_orbax(tree, folder):
    """`tree` as the plain dicts that a checkpoint gives to somebody who lacks its classes."""
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(folder / "checkpoint", tree)
        checkpointer.wait_until_finished()
        return checkpointer.restore(folder / "checkpoint")


def fsdp_mesh():
    return Mesh(np.array(jax.devices()[:2]), ("fsdp",))


class LogicalAxes:
    """As MaxText: a Linen model whose boxes name its axes, from which the state's follow."""

    def __init__(self, lib):
        self.lib = lib
        warmup, decay = lib.linear_schedule(0.0, 0.1, 2), lib.cosine_decay_schedule(0.1, 4, 0.1)
        rate = lib.join_schedules([warmup, decay, lib.constant_schedule(0.01)], [2, 6])
        self.tx = lib.adamw(rate, b1=0.9, b2=0.95, eps=1e-8, eps_root=0.0, weight_decay=0.1)
        boxed = nn.with_logical_partitioning(nn.initializers.normal(1.0), ("embed", "mlp"))
        self.model = nn.Dense(4, kernel_init=boxed)

    def start(self):
        def create():
            params = self.model.init(jax.random.key(0), X)
            return TrainState.create(apply_fn=None, params=params, tx=self.tx)

        axes = nn.get_partition_spec(jax.eval_shape(create))
        self.shardings = nn.logical_to_mesh_sharding(axes, fsdp_mesh(), [("embed", "fsdp")])
        return nn.unbox(jax.jit(create, out_shardings=self.shardings)())

    def step(self, state):
        grads = jax.grad(lambda params: error(self.model.apply(params, X)))(state.params)
        clipped, _ = self.lib.clip_by_global_norm(1.0).update(grads, state, None)
        return state.apply_gradients(grads=clipped), self.lib.global_norm(grads)

    def resume(self, old, folder):
        fresh = self.start()
        opt_state, _ = optx.carry_over(through_orbax(old, folder)["opt_state"], fresh.opt_state)
        assert_matrices_are_split(opt_state)
        return fresh.replace(params=old.params, opt_state=opt_state)


@struct.dataclass
class Run:
    params: object
    opt_state: object


class Injected:
    """As Levanter: an Equinox model, and a chain built inside `inject_hyperparams` to be logged."""

    def __init__(self, lib):
        def decays(model):
            return jax.tree.map(lambda x: x.ndim > 1, model)

        def build(learning_rate):
            return lib.chain(
                lib.clip_by_global_norm(1.0),
                lib.scale_by_adam(0.9, 0.95, 1e-8),
                lib.add_decayed_weights(0.1, decays),
                lib.scale(-learning_rate),
            )

        main = lib.cosine_decay_schedule(0.1, 4, 0.5)
        rate = lib.join_schedules([main, lib.linear_schedule(main(4), 0.0, 4)], [4])
        self.tx = lib.inject_hyperparams(build)(learning_rate=rate)

    def start(self):
        model = eqx.nn.Linear(4, 4, key=jax.random.key(0))
        return Run(model, self.tx.init(model))

    def step(self, run):
        loss, grads = eqx.filter_value_and_grad(lambda m: error(jax.vmap(m)(X)))(run.params)
        updates, opt_state = self.tx.update(grads, run.opt_state, params=run.params, obj_fn=error)
        log = {f"optim/{name}": value for name, value in opt_state.hyperparams.items()}
        return Run(eqx.apply_updates(run.params, updates), opt_state), (loss, log)

    def resume(self, old, folder):
        return Run(old.params, optx.carry_over(old.opt_state, self.tx.init(old.params))[0])


class Masks:
    """As big_vision: one flat chain of masked links, with a frozen stem and a faster head."""

    def __init__(self, lib):
        def only(*names):
            return {name: name in names for name in ("stem", "body", "head")}

        self.lib, trained = lib, only("body", "head")
        factored = optax.scale_by_factored_rms(min_dim_size_to_factor=4)
        rule = lib.chain(factored, lib.clip_by_block_rms(0.9), optax.ema(0.9, debias=False))
        self.tx = lib.chain(
            lib.masked(lib.clip_by_global_norm(1.0), trained),
            lib.masked(rule, only("body")),
            lib.masked(lib.scale_by_adam(b2=0.95), only("head")),
            lib.scale(0.03),
            lib.masked(lib.scale(3.0), only("head")),
            lib.add_decayed_weights(0.01, only("stem", "body")),
            lib.masked(lib.scale_by_schedule(lambda t: 1 / jnp.sqrt(t + 1.0)), only("body")),
            lib.masked(lib.scale_by_schedule(lambda t: 1 - t / 10), only("head")),
            lib.masked(lib.set_to_zero(), only("stem")),
            lib.scale(-1.0),
        )

    def start(self):
        params = random_tree(shapes=dict.fromkeys(("stem", "body", "head"), (4, 4)))
        return Run(params, jax.jit(self.tx.init)(params))

    def step(self, run):
        grads = jax.grad(lambda p: error(jnp.tanh(X @ p["stem"] @ p["body"]) @ p["head"]))
        updates, opt_state = self.tx.update(grads(run.params), run.opt_state, run.params)
        params = self.lib.apply_updates(run.params, updates)
        return Run(params, opt_state), self.lib.global_norm(updates)

    def resume(self, old, folder):
        saved = serialization.msgpack_restore(serialization.to_bytes(old.opt_state))
        return Run(old.params, optx.carry_over(saved, self.tx.init(old.params))[0])


class Filtered:
    """As openpi: NNX state cut down to what trains, and arrays split over a mesh by their size."""

    def __init__(self, lib):
        self.lib = lib
        rate = lib.warmup_cosine_decay_schedule(
            init_value=0.01, peak_value=0.1, warmup_steps=1, decay_steps=5, end_value=0.01
        )
        adamw = lib.adamw(rate, b1=0.9, b2=0.95, eps=1e-8, weight_decay=1e-10, mask=None)
        slowed = optax.MultiSteps(adamw, 3) if lib is optax else optx.accumulate(adamw, 3)
        self.tx = lib.chain(lib.clip_by_global_norm(1.0), slowed)

    def start(self):
        def create():
            model = nnx.LoRALinear(4, 4, lora_rank=2, rngs=nnx.Rngs(0))
            self.graph, params = nnx.split(model)
            return Run(params, self.tx.init(nnx.filter_state(params, nnx.LoRAParam)))

        def by_size(x):
            return NamedSharding(fsdp_mesh(), PartitionSpec(*["fsdp"] * (x.ndim == 2)))

        return jax.jit(create, out_shardings=jax.tree.map(by_size, jax.eval_shape(create)))()

    def step(self, run):
        trained, frozen = nnx.split_state(run.params, nnx.LoRAParam, ...)
        grads = jax.grad(lambda p: error(nnx.merge(self.graph, p, frozen)(X)))(trained)
        updates, opt_state = self.tx.update(grads, run.opt_state, trained)
        params = nnx.merge_state(self.lib.apply_updates(trained, updates), frozen)
        return Run(params, opt_state), self.lib.global_norm(grads)

    def resume(self, old, folder):
        opt_state, _ = optx.carry_over(through_orbax(old.opt_state, folder), self.start().opt_state)
        assert_matrices_are_split(opt_state)
        return dataclasses.replace(old, opt_state=opt_state)


def assert_matrices_are_split(state):
    matrices = [x for x in jax.tree.leaves(state) if x.ndim == 2]
    assert matrices and all(x.sharding.spec[0] == "fsdp" for x in matrices)


def advance(step, run):
    logs = []
    for _ in range(STEPS):
        run, log = step(run)
        logs.append(log)
    return run, logs


@pytest.mark.quick("Injected", "Masks")
@pytest.mark.filterwarnings("ignore:optax.global_norm:DeprecationWarning")
@pytest.mark.parametrize("trainer", [LogicalAxes, Injected, Masks, Filtered])
def test_a_trainer_runs_and_resumes_as_under_optax(trainer, tmp_path):
    theirs, ours = trainer(optax), trainer(optx)
    their_step, our_step = (functools.partial(advance, jax.jit(t.step)) for t in (theirs, ours))
    halfway, early_logs = their_step(theirs.start())
    end, late_logs = their_step(halfway)

    run, logs = our_step(ours.start())
    assert_close((run.params, logs), (halfway.params, early_logs), 1e-4, 1e-5)
    run, logs = our_step(ours.resume(halfway, tmp_path))
    assert_close((run.params, logs), (end.params, late_logs), 1e-4, 1e-5)
