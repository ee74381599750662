"""Lists what version 0.1 saved in `release_0_1/`, so that tests can rebuild it and compare.

That version wrote the files with `save`, and none may change. The modules for later releases use
the helpers here too.
"""

import functools
import inspect
import json
import pathlib
import pickle
import shutil
import tempfile

import flax.linen as nn
import flax.serialization
import jax
import jax.numpy as jnp
import orbax.checkpoint as ocp
from flax import nnx

import optx
from tests.catalog import released
from tests.helpers import gradients, needs_weight, random_tree, through_update, train

FOLDER = pathlib.Path(__file__).parent / "release_0_1"

# What these entries of the catalogue were when their states and pickles were saved. Each would
# climb the loss, which `step` does not allow, so the saved forms are tested through `update`.
RETIRED = {
    "masked": lambda x: optx.masked(optx.adamw(x), released.ONLY_W),
    "scale_by_adam": lambda x: optx.scale_by_adam(b2=x),
}
CATALOG = {
    name: RETIRED.get(name, make) for name, make in (released.PUBLIC | released.VARIANTS).items()
}


def start_counting(params):
    return jnp.zeros((), jnp.int32)


def halve(grads, count, params=None):
    return jax.tree.map(lambda g: -g / 2, grads), count + 1


TRANSFORMATIONS = {name: functools.partial(make, 0.1) for name, make in CATALOG.items()} | {
    "pair": lambda: optx.GradientTransformation(start_counting, halve),
    "named-links": lambda: optx.chain((start_counting, halve), slow=optx.ema(0.5)),
    "routed-muon": lambda: optx.muon(
        0.1, muon_weight_dimension_numbers=optx.by_path({"b": None}, default=True)
    ),
}

CYCLE = {"init_value": 0.0, "peak_value": 1.0, "warmup_steps": 2, "decay_steps": 6}
SCHEDULES = {
    "constant": lambda: optx.constant_schedule(0.5),
    "linear": lambda: optx.linear_schedule(1.0, 0.1, 8, 2),
    "polynomial": lambda: optx.polynomial_schedule(1.0, 0.1, 2, 8),
    "exponential": lambda: optx.exponential_decay(1.0, 3, 0.5, 1, True, 0.2),
    "cosine": lambda: optx.cosine_decay_schedule(1.0, 9, 0.1),
    "warmup-cosine": lambda: optx.warmup_cosine_decay_schedule(**CYCLE),
    "warmup-stable": lambda: optx.warmup_stable_decay_schedule(0.0, 1.0, 2, 3, 4),
    "piecewise": lambda: optx.piecewise_constant_schedule(1.0, {3: 0.5, 7: 0.1}),
    "onecycle": lambda: optx.cosine_onecycle_schedule(10, 1.0),
    "joined": lambda: optx.join_schedules(
        [optx.constant_schedule(1.0), optx.linear_schedule(1.0, 0.0, 4)], [5]
    ),
    "sgdr": lambda: optx.sgdr_schedule([CYCLE, CYCLE]),
}


def first_params():
    return random_tree() | {"b": random_tree(dtype=jnp.bfloat16)["b"]}


def step(tx, grads, params, state):
    """One step of any saved transformation, with the keywords that it needs."""
    if isinstance(tx, optx.masked | optx.scale_by_adam):  # see RETIRED
        return through_update(tx, grads, params, state)
    weight = {"weight": 2.0} if needs_weight(tx) else {}
    return tx.step(grads, params, state, value=1.0, **weight)


def trained_state(tx):
    return jax.device_get(train(tx, first_params(), gradients(3), step)[1])


def results():
    """Objects that are neither transformations nor schedules, but may end up in a pickle."""
    params, tx = first_params(), CATALOG["chain"](0.1)
    return {
        "by_path": optx.by_path({"b": False, "*": True}, default=None),
        "summary": optx.summary(tx, params),
        "report": optx.carry_over(tx.init(params), optx.kahan(optx.adamw(0.1)).init(params))[1],
        "methods": tuple(tx),
    }


def public_objects():
    names = {name: getattr(optx, name) for name in optx.__all__ if name != "plot"}
    return names | {f"plot.{name}": getattr(optx.plot, name) for name in optx.plot.__all__}


METHODS = {f"sgd.{name}": getattr(optx.sgd(0.1), name) for name in ("init", "update", "step")}
METHODS |= {f"Rule.{name}": getattr(optx.Rule, name) for name in ("slots", "prepare", "apply")}


def signatures(names, methods=METHODS):
    """For each of these public callables, the name, kind and default of each parameter."""
    callables = public_objects() | methods
    callables["GradientTransformation"] = functools.partial(
        optx.GradientTransformation.__init__, None
    )
    return {
        name: [
            [p.name, p.kind.name, None if p.default is p.empty else repr(p.default)]
            for p in inspect.signature(callables[name]).parameters.values()
        ]
        for name in names
    }


def _every_tree():
    groups = {"fit": optx.adamw(0.1), "fixed": optx.set_to_zero()}
    rule = optx.partition(groups, optx.by_path({"scale": "fixed"}, default="fit"))
    links = optx.chain(optx.clip_by_global_norm(1.0), rule, optx.lookahead(None, 3), optx.ema(0.9))
    return optx.skip_nonfinite(optx.accumulate(optx.master_weights(links), 2))


# Between them: every tree that a record holds, and slots of other shapes than their parameter's.
BOXED = {
    "wrappers": _every_tree,
    "int8": lambda: optx.kahan(optx.adamw(0.01, state_dtype="int8")),
    "adafactor": lambda: optx.adafactor(0.1, 2),
}
BOXED_SHAPES = {"kernel": (16, 4), "bias": (4,), "scale": (4,)}


def _arrays():
    arrays = random_tree(shapes=BOXED_SHAPES)
    return arrays | {"bias": arrays["bias"].astype(jnp.bfloat16)}


class Linen:
    """A run on `nn.Partitioned` parameters. `tree` is what a checkpoint of it holds."""

    def __init__(self, tx):
        self.tx, params = tx, self._boxed(_arrays())
        self.tree = {"params": params, "state": tx.init(params)}

    @staticmethod
    def _boxed(arrays):
        return arrays | {"kernel": nn.Partitioned(arrays["kernel"], ("a", None))}

    def train(self, grads):
        grads = [self._boxed(g) for g in grads]
        params, state = train(self.tx, self.tree["params"], grads, state=self.tree["state"])
        self.tree = {"params": params, "state": state}

    def weights(self):
        params = self.tree["params"]
        return nn.unbox({"last": params, "eval": optx.eval_params(self.tree["state"], params)})

    def as_dicts(self):
        return flax.serialization.to_state_dict(self.tree)

    def restore(self, tree):
        self.tree = jax.tree.map(jnp.asarray, tree)

    def restore_dicts(self, dicts):
        self.restore(flax.serialization.from_state_dict(self.tree, dicts))


class Nnx:
    """The same under `nnx.Optimizer`."""

    def __init__(self, tx):
        self.model = nnx.Dict({name: nnx.Param(x) for name, x in _arrays().items()})
        self.optimizer = nnx.Optimizer(self.model, tx, wrt=nnx.Param)

    @property
    def tree(self):
        return {"params": nnx.state(self.model), "state": nnx.state(self.optimizer)}

    def train(self, grads):
        step = nnx.jit(lambda optimizer, model, g: optimizer.update(model, g))
        for g in grads:
            step(self.optimizer, self.model, nnx.State({k: nnx.Param(x) for k, x in g.items()}))

    def weights(self):
        params = nnx.state(self.model)
        average = optx.eval_params(self.optimizer.opt_state, params)
        return {"last": nnx.to_pure_dict(params), "eval": nnx.to_pure_dict(average)}

    def as_dicts(self):
        return {key: nnx.to_pure_dict(part) for key, part in self.tree.items()}

    def restore(self, tree):
        tree = jax.tree.map(jnp.asarray, tree)
        nnx.update(self.model, tree["params"])
        nnx.update(self.optimizer, tree["state"])

    def restore_dicts(self, dicts):
        tree = self.tree
        for key, part in tree.items():
            nnx.replace_by_pure_dict(part, dicts[key])
        self.restore(tree)


RUNS = {
    f"{host.__name__.lower()}-{name}": lambda host=host, make=make: host(make())
    for host in (Linen, Nnx)
    for name, make in BOXED.items()
}


def boxed_gradients():
    """Those before the checkpoint, and those after it."""
    grads = gradients(8, shapes=BOXED_SHAPES)
    return grads[:5], grads[5:]


def write(file, data):
    with open(file, "xb") as new:  # never over a saved one
        new.write(data)


def save_pickles(folder, transformations, schedules, others):
    objects = {f"transformation/{name}": make() for name, make in transformations.items()}
    for name, make in transformations.items():
        objects[f"state/{name}"] = trained_state(make())
    for name, make in schedules.items():
        objects[f"schedule/{name}"] = (make(), make()(jnp.arange(14)).tolist())
    # Each is pickled by itself, so that one that no longer loads hides no other.
    pickles = {name: pickle.dumps(x) for name, x in (objects | others).items()}
    write(folder / "pickles.pickle", pickle.dumps(pickles))


def save_signatures(folder, surface):
    lines = (f"{json.dumps(name)}: {json.dumps(x)}" for name, x in surface.items())
    write(folder / "signatures.json", ("{\n" + ",\n".join(lines) + "\n}\n").encode())


def save():
    public = {f"public/{name}": item for name, item in public_objects().items()}
    save_pickles(FOLDER, TRANSFORMATIONS, SCHEDULES, public | results())
    save_signatures(FOLDER, signatures(public_objects() | METHODS))

    before, after = boxed_gradients()
    dicts, trees = {}, {}
    for name, make in RUNS.items():
        run = make()
        run.train(before)
        saved, trees[name] = run.as_dicts(), jax.device_get(run.tree)
        run.train(after)
        dicts[name] = {"saved": saved, "later": run.weights()}
    write(FOLDER / "boxed.msgpack", flax.serialization.msgpack_serialize(dicts))
    with tempfile.TemporaryDirectory() as scratch:
        with ocp.StandardCheckpointer() as checkpointer:
            checkpointer.save(f"{scratch}/boxed", trees)
        archive = shutil.make_archive(f"{scratch}/archive", "zip", f"{scratch}/boxed")
        write(FOLDER / "boxed_orbax.zip", pathlib.Path(archive).read_bytes())
