"""Random nestings of transformations, each beside a float64 NumPy model written from the manual.

A model maps `(updates, params, state)` to new updates. The first two are dicts by leaf, which leave
out a leaf with no gradient, or a frozen one. The state starts empty, and is changed in place.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import optx

LEAVES = "abc"
START = dict(zip(LEAVES, np.random.default_rng(0).uniform(-1, 1, (3, 2))))
PROJECTED = set()  # the leaves that a projection has moved inside the current lookahead


class Pair(NamedTuple):
    tx: optx.GradientTransformation
    model: Callable
    frozen: frozenset = frozenset()  # their gradients reach no link, not even an earlier one


def only(tree, keys):
    return {k: x for k, x in tree.items() if k in keys}


def moved(p, u):
    return {k: x + u.get(k, 0) for k, x in p.items()}


def sgd(rng):
    def model(u, p, s):
        s["steps"] = s.get("steps", 0) + 1
        for k, g in u.items():
            s[k] = 0.5 * s.get(k, 0) + g
        return {k: -0.2 / s["steps"] * s[k] for k in u}

    return Pair(optx.sgd(_falling_rate, 0.5), model)


def _falling_rate(step):
    return 0.2 / (step + 1)


def adamw(rng):
    def model(u, p, s):
        t = s["age"] = s.get("age", 0) + bool(u)
        for k, g in u.items():
            m, v = s.get(k, (0, 0))
            s[k] = (0.9 * m + 0.1 * g, 0.8 * v + 0.2 * g * g)
        steps = {k: s[k][0] / (1 - 0.9**t) / (np.sqrt(s[k][1] / (1 - 0.8**t)) + 0.1) for k in u}
        return {k: -0.1 * (steps[k] + 0.5 * p[k]) for k in u}

    make = optx.inject_hyperparams(optx.adamw) if rng.random() < 0.3 else optx.adamw
    return Pair(make(0.1, b2=0.8, eps=0.1, weight_decay=0.5), model)


def clip(rng):
    def model(u, p, s):
        norm = np.sqrt(sum(np.sum(g * g) for g in u.values()))
        return {k: g * (0.3 / np.maximum(norm, 0.3)) for k, g in u.items()}

    return Pair(optx.clip_by_global_norm(0.3), model)


def project(rng):
    def model(u, p, s):
        PROJECTED.update(u)
        return {k: np.clip(p[k] + u[k], -0.8, 0.8) - p[k] for k in u}

    return Pair(optx.project(_to_box), model)


def _to_box(params):
    return jax.tree.map(lambda x: jnp.clip(x, -0.8, 0.8), params)


def ema(rng):
    every = int(rng.integers(1, 3))

    def model(u, p, s):
        s["steps"] = s.get("steps", 0) + 1
        average = s.setdefault("average", {})
        for k, x in moved(p, u).items():
            if s["steps"] % every == 0:
                average[k] = 0.7 * average.get(k, START[k]) + 0.3 * x
        return u

    return Pair(optx.ema(0.7, every=every), model)


def run(pair, u, p, s, name="inner"):
    return pair.model(u, p, s.setdefault(name, {}))


def chain(rng, *pairs):
    def model(u, p, s):
        for i, pair in enumerate(pairs):
            u = run(pair, u, p, s, i)
        return u

    return Pair(
        optx.chain(*(pair.tx for pair in pairs)),
        model,
        frozenset().union(*(x.frozen for x in pairs)),
    )


def lookahead(rng, inner):
    period, momentum = int(rng.integers(2, 4)), rng.choice([0, 0.5])
    resets = rng.random() < 0.3 and isinstance(inner.tx, optx.adamw)

    def model(u, p, s):
        PROJECTED.clear()
        u, s["steps"] = dict(run(inner, u, p, s)), s.get("steps", 0) + 1
        if s["steps"] % period == 0:
            for k, fast in moved(p, u).items():
                slow, b = s.get(k, (START[k], 0))
                b = momentum * b + fast - slow
                bound = 0.8 if momentum and k in PROJECTED else np.inf
                s[k] = (np.clip(slow + 0.6 * b, -bound, bound), b)
                u[k] = s[k][0] - p[k]
            if resets:
                del s["inner"]
        return u

    return Pair(
        optx.lookahead(inner.tx, period, 0.6, resets, momentum=momentum), model, inner.frozen
    )


def accumulate(rng, inner):
    def model(u, p, s):
        s.setdefault("window", []).append(u)
        if len(s["window"]) < 2:
            return {k: np.zeros(2) for k in u}
        window = s.pop("window")
        keys = {k for grads in window for k in grads}
        return run(inner, {k: sum(g.get(k, 0) for g in window) / 2 for k in keys}, p, s)

    return Pair(optx.accumulate(inner.tx, 2), model, inner.frozen)


def guard(rng, inner):
    def model(u, p, s):
        if all(np.isfinite(g).all() for g in u.values()):
            return run(inner, u, p, s)
        return {k: np.zeros(2) for k in u}

    spikes = functools.partial(optx.skip_spikes, watch="norm")  # too few steps for any spike
    wrap = rng.choice([optx.skip_nonfinite, spikes])
    return Pair(wrap(inner.tx), model, inner.frozen)


def _some_leaves(rng):
    return rng.permutation(list(LEAVES))[: rng.integers(1, 3)].tolist()


def masked(rng, inner):
    own = _some_leaves(rng)

    def model(u, p, s):
        return {k: -0.5 * g for k, g in u.items() if k not in own} | run(
            inner, only(u, own), only(p, own), s
        )

    others = optx.masked(optx.scale(-0.5), {k: k not in own for k in LEAVES})
    tx = optx.chain(others, optx.masked(inner.tx, {k: k in own for k in LEAVES}))
    return Pair(tx, model, inner.frozen & set(own))


def partition(rng, first, second):
    own = _some_leaves(rng)
    rest = set(LEAVES) - set(own)

    def model(u, p, s):
        ours = run(first, only(u, own), only(p, own), s, 1)
        return ours | run(second, only(u, rest), only(p, rest), s, 2)

    labels = {k: 1 if k in own else 2 for k in LEAVES}
    return Pair(
        optx.partition({1: first.tx, 2: second.tx}, labels),
        model,
        first.frozen & set(own) | second.frozen & rest,
    )


def frozen(rng, inner):
    own = _some_leaves(rng)

    def model(u, p, s):
        return run(inner, only(u, own), only(p, own), s)

    return Pair(
        optx.chain(optx.freeze({k: k not in own for k in LEAVES}), inner.tx),
        model,
        inner.frozen | set(LEAVES) - set(own),
    )


def unchanged(rng, inner):
    """Wrappers that change no number of float32 training."""
    wrap = rng.choice([optx.record_norms, optx.master_weights, optx.kahan])
    return Pair(wrap(inner.tx), inner.model, inner.frozen)


def draw(rng, depth):
    """A nesting that optx accepts."""
    tx, model, hidden = _draw(rng, depth)
    return Pair(tx, lambda u, p, s: model(only(u, set(LEAVES) - hidden), p, s), hidden)


def _draw(rng, depth):
    if depth == 0:
        return rng.choice([sgd, adamw])(rng)
    while True:
        inner = _draw(rng, depth - 1)
        try:
            match rng.integers(10):
                case 0:
                    return chain(rng, clip(rng), inner)
                case 1:
                    return chain(rng, inner, rng.choice([clip, project])(rng))
                case 2:
                    return partition(rng, inner, _draw(rng, rng.integers(depth)))
                case 3:
                    return chain(rng, inner, ema(rng))
            wrappers = [lookahead, accumulate, guard, guard, masked, frozen, unchanged]
            return rng.choice(wrappers)(rng, inner)
        except ValueError:  # an order that optx refuses
            continue
