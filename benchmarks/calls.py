"""Times optx beside Optax in each way that people call an optimizer, and prints Markdown tables.

    python -m benchmarks.calls [--all] [--only WORDS]

A row is a model, a dtype, a call and a chain. By default each model meets each call once, while the
chains and dtypes take turns; `--all` crosses them all, which takes hours. Every figure is Optax's
time over optx's, so above 1 is faster.
"""

import argparse
import functools
import itertools
import statistics
import time

import jax
import jax.numpy as jnp
import numpy as np
import optax
import optax.contrib
from flax import nnx

import optx
from benchmarks.shared import trees
from benchmarks.shared.recipes import Jax, OptaxRecipe, clipped, recipe, schedule
from optx._check.timing import sample

MODELS = {
    "linear fit": [(2,), ()],
    "small MLP": trees.mlp(64, 128, 128, 10),
    "deep MLP": trees.mlp(*[32] * 41),
    "LoRA": trees.lora(adapters=128),
    "ResNet-18": trees.resnet18(),
}
CHAINS = {
    "SGD": lambda library: library.sgd(1e-2, momentum=0.9),
    "Adam": lambda library: library.adam(1e-3),
    "clip + AdamW": clipped,
}
RECIPE = "guarded recipe"
DTYPES = ("float32", "bfloat16")


def arrays(model, dtype="float32", seed=0):
    values = trees.random_arrays(MODELS[model], seed)
    return {f"leaf_{i}": jnp.asarray(x, dtype) for i, x in enumerate(values)}


def entrants(chain, params):
    """Each library's way to run `chain`. They only hold the functions, which the calls compile."""
    ours = recipe(guarded=True) if chain == RECIPE else CHAINS[chain](optx)
    field = {x: Jax(ours, params, through=x, jit=False) for x in ("update", "step")}
    if chain == RECIPE:
        return field | {"Optax": OptaxRecipe(True, params, jit=False)}
    theirs = CHAINS[chain](optax)
    flat = optax.flatten(theirs)
    return field | {"Optax": Jax(theirs, params, jit=False), "flat": Jax(flat, params, jit=False)}


# Each call takes an entrant and a tree like the parameters, and returns the function to time.


def repeated(function, data, carry):
    """Calls `function(data, carry)`, each time on the carry that it last returned."""
    held = [carry]

    def call():
        held.append(function(data, held.pop()))
        return held[0]

    return call


def without_jit(entrant, grads):
    return repeated(lambda grads, carry: entrant.advance(grads, *carry), grads, entrant.carry)


def jitted(entrant, grads, donated=()):
    function = jax.jit(lambda grads, carry: entrant.advance(grads, *carry), donate_argnums=donated)
    return repeated(function, grads, entrant.carry)


def train(entrant, target, params, steps):
    """A whole run on the cheapest of losses, which is half the squared distance to `target`."""

    def step(carry, _):
        grads = jax.tree.map(jnp.subtract, entrant.fast_weights(carry), target)
        return entrant.advance(grads, *carry), None

    return entrant.fast_weights(jax.lax.scan(step, entrant.start(params), length=steps)[0])


def run_length(params):
    """Enough steps that the run, and not its call, takes the time."""
    return int(np.clip(2e7 // sum(x.size + 1000 for x in params.values()), 5, 2000))


def scanned(entrant, target):
    run = jax.jit(functools.partial(train, entrant, steps=run_length(target)))
    return functools.partial(run, target, entrant.fast_weights(entrant.carry))


def batched(entrant, target):
    """A population of runs from one start, each with a target of its own."""
    size = 2 if sum(x.size for x in target.values()) > 1e6 else 16
    targets = jax.tree.map(lambda x: jnp.stack([x + k for k in range(size)]), target)
    run = functools.partial(train, entrant, steps=max(run_length(target) // size, 5))
    run = jax.jit(jax.vmap(run, in_axes=(0, None)))
    return functools.partial(run, targets, entrant.fast_weights(entrant.carry))


def differentiated(entrant, target):
    """The derivative of where a run of 20 steps ends, with respect to where it starts."""

    def outer_loss(params, target):
        end = train(entrant, target, params, 20)
        return sum(jnp.sum(jnp.square(x), dtype=float) for x in end.values())

    run = jax.jit(jax.grad(outer_loss))
    return functools.partial(run, entrant.fast_weights(entrant.carry), target)


def in_nnx(entrant, grads):
    model = nnx.Dict({name: nnx.Param(x) for name, x in entrant.carry[0].items()})
    grads = jax.tree.unflatten(jax.tree.structure(nnx.state(model)), jax.tree.leaves(grads))
    optimizer = nnx.Optimizer(model, entrant.tx, wrt=nnx.Param)
    update = nnx.jit(lambda optimizer, model, grads: optimizer.update(model, grads))

    def call():
        update(optimizer, model, grads)
        return optimizer.step[...]

    return call


def mapped(entrant, grads):
    def step(grads, carry):
        return entrant.advance(jax.lax.pmean(grads, "devices"), *carry)

    copies = jax.tree.map(lambda x: np.stack([x] * jax.device_count()), (grads, entrant.carry))
    return repeated(jax.pmap(step, "devices", donate_argnums=1), *jax.pmap(lambda x: x)(copies))


CALLS = {
    "no jit": without_jit,
    "jit": jitted,
    "jit, donated": functools.partial(jitted, donated=1),
    "scan": scanned,
    "vmap of scan": batched,
    "grad of scan": differentiated,
    "nnx.Optimizer": in_nnx,
    "pmap": mapped,
}


def rows(crosses_all):
    """The rows as (model, dtype, call, chain)."""
    chains = [*CHAINS, RECIPE]
    if crosses_all:
        found = list(itertools.product(MODELS, DTYPES, CALLS, chains))
    else:
        found = [("small MLP", "float32", "no jit", chain) for chain in CHAINS]
        found.append(("linear fit", "float32", "scan", "clip + AdamW"))
        for (m, model), (c, call) in itertools.product(enumerate(MODELS), enumerate(CALLS)):
            found.append((model, DTYPES[(m + 2 * c) % 3 == 2], call, chains[(m + c) % 4]))
    # Optax's lookahead needs parameters of its own class, which NNX cannot hold.
    return [x for x in dict.fromkeys(found) if x[2:] != ("nnx.Optimizer", RECIPE)]


def medians(steps):
    """The median ratio of Optax's time to each entrant's, and Optax's median time."""
    for step in steps.values():
        jax.block_until_ready(step())
    began = time.perf_counter()
    jax.block_until_ready(steps["Optax"]())
    calls = int(np.clip(0.02 / (time.perf_counter() - began), 1, 100))
    return ratios(sample(steps, calls, seconds=1.5)[0])


def ratios(times):
    theirs = np.asarray(times["Optax"])
    return {name: np.median(theirs / own) for name, own in times.items()}, np.median(theirs)


def time_row(model, dtype, call, chain):
    field = entrants(chain, arrays(model, dtype))
    if call == "nnx.Optimizer":  # it calls `update` itself
        del field["step"]
    return medians({name: CALLS[call](x, arrays(model, dtype, 1)) for name, x in field.items()})


# First calls. Each takes a library, and returns a function that is timed once, with empty caches.


def first_init(model, library):
    return functools.partial(clipped(library).init, arrays(model))


def first_step(model, library):
    entrant = Jax(clipped(library), arrays(model), jit=False)
    return without_jit(entrant, arrays(model, seed=1))


def compiling(model, chain, library):
    entrant = entrants(chain, arrays(model))["update" if library is optx else "Optax"]
    step = jax.jit(lambda grads, carry: entrant.advance(grads, *carry), donate_argnums=1)
    return lambda: step.lower(arrays(model), entrant.carry).compile()


FIRST_CALLS = {
    "first init, small MLP": functools.partial(first_init, "small MLP"),
    "first init, ResNet-18": functools.partial(first_init, "ResNet-18"),
    "first step with no jit, small MLP": functools.partial(first_step, "small MLP"),
    "first step with no jit, deep MLP": functools.partial(first_step, "deep MLP"),
    "first step with no jit, LoRA": functools.partial(first_step, "LoRA"),
    "first step with no jit, ResNet-18": functools.partial(first_step, "ResNet-18"),
} | {
    f"compiling {chain}, {model}": functools.partial(compiling, model, chain)
    for model in ("small MLP", "ResNet-18")
    for chain in ("Adam", "clip + AdamW", RECIPE)
}


def time_first_call(prepare):
    times = {"update": [], "Optax": []}
    for _, (name, library) in itertools.product(range(3), zip(times, (optx, optax))):
        call = prepare(library)
        jax.clear_caches()
        began = time.perf_counter()
        jax.block_until_ready(call())
        times[name].append(time.perf_counter() - began)
    return ratios(times)


# What else a loop without `jit` calls. Each returns optx's function and its nearest in Optax.


def with_a_new_rate():
    params, grads = arrays("small MLP"), arrays("small MLP", seed=1)

    def stepper(library):
        rates = itertools.count(1e-3, 1e-9)

        def build():
            return library.chain(library.clip_by_global_norm(1.0), library.adamw(next(rates)))

        def step(grads, carry):
            updates, state = build().update(grads, carry[1], carry[0])
            return library.apply_updates(carry[0], updates), state

        return repeated(step, grads, (params, build().init(params)))

    return stepper(optx), stepper(optax)


def calling_a_schedule():
    return [functools.partial(schedule(library), 500) for library in (optx, optax)]


def states_with_a_rate():
    params, injected = arrays("small MLP"), optax.inject_hyperparams(optax.adamw)(1e-3)
    theirs = optax.chain(optax.clip_by_global_norm(1.0), injected)
    return clipped(optx).init(params), theirs.init(params)


def reading_metrics():
    ours, theirs = states_with_a_rate()
    return lambda: optx.metrics(ours), lambda: optax.tree.get(theirs, "learning_rate")


def setting_the_rate():
    ours, theirs = states_with_a_rate()
    return (
        lambda: optx.set_learning_rate(ours, 1e-4),
        lambda: optax.tree.set(theirs, learning_rate=jnp.asarray(1e-4)),
    )


def reading_eval_params():
    params, grads = arrays("small MLP"), arrays("small MLP", seed=1)
    ours, theirs = (
        tx.update(grads, tx.init(params), params)[1]
        for tx in (optx.schedule_free_adamw(1e-3), optax.contrib.schedule_free_adamw(1e-3))
    )
    return (
        lambda: optx.eval_params(ours, params),
        lambda: optax.contrib.schedule_free_eval_params(theirs, params),
    )


def stepping_lbfgs():
    params, target = arrays("small MLP"), arrays("small MLP", seed=1)

    def loss(params):
        return sum(jnp.sum((params[name] - x) ** 4) for name, x in target.items())

    value, grads = jax.value_and_grad(loss)(params)
    extra = {"value": value, "grad": grads, "value_fn": loss}
    pair = optx.lbfgs(), optax.lbfgs()
    return [functools.partial(tx.update, grads, tx.init(params), params, **extra) for tx in pair]


IN_A_LOOP = {
    "clip + AdamW, built again with a new rate": with_a_new_rate,
    "a schedule": calling_a_schedule,
    "metrics": reading_metrics,
    "set_learning_rate": setting_the_rate,
    "eval_params": reading_eval_params,
    "lbfgs": stepping_lbfgs,
}


def time_in_a_loop(prepare):
    return medians(dict(zip(("update", "Optax"), prepare())))


def print_table(heading, work, words):
    """Prints the rows of `work` whose titles have all the `words`, and their geometric means."""
    work = {title: x for title, x in work.items() if all(word in title for word in words)}
    if not work:
        return
    print(f"\n| {heading} | Optax, ms | `update` | `step` | `optax.flatten`, where it wins |")
    print("|---|---|---|---|---|")
    found = {"update": [], "step": []}
    for title, measure in work.items():
        speeds, seconds = measure()
        cells = [f"{speeds[name]:.2f}" if name in speeds else "" for name in found]
        best = max(speeds.get(name, 0) for name in ("Optax", *found))
        flat = f"{speeds['flat']:.2f}" if speeds.get("flat", 0) > best else ""
        print(f"| {title} | {1e3 * seconds:.3g} | {' | '.join(cells)} | {flat} |", flush=True)
        for name in found.keys() & speeds.keys():
            found[name].append(speeds[name])
        jax.clear_caches()
    means = [f"{statistics.geometric_mean(x):.2f}" if x else "" for x in found.values()]
    print(f"| Geometric mean | | {' | '.join(means)} | |")


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--all", action="store_true", help="cross everything")
    parser.add_argument("--only", default="", help="words, between commas, that a row must have")
    options = parser.parse_args(arguments)
    words = [word.strip() for word in options.only.split(",")]
    steps = {", ".join(x): functools.partial(time_row, *x) for x in rows(options.all)}
    print_table("Model, dtype, call, chain", steps, words)
    for heading, work, timer in (
        ("First call", FIRST_CALLS, time_first_call),
        ("In a loop with no jit", IN_A_LOOP, time_in_a_loop),
    ):
        print_table(heading, {k: functools.partial(timer, x) for k, x in work.items()}, words)


if __name__ == "__main__":
    main()
