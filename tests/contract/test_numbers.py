"""Any numeric argument of any transformation may be an array, batched, or differentiated.

Each entry's numbers, its defaults included, are gathered into one vector. So one program serves for
every argument, at its own value and at each end of its range.
"""

import functools
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import optx
from optx._config.arguments import Whole, Within
from optx._config.base import Config, check_in
from optx._wrappers.inject import Injected
from tests.helpers import gradients, random_tree, stack, through_step

STEPS = 5
# At these points the step has no derivative.
SINGULAR = {
    ("adabelief", "adabelief.b1=0"),  # it divides by a spread of 0
    ("rmsprop", "rmsprop.decay=0"),  # so does this, when centered
    ("adadelta", "adadelta.eps=0"),  # the root of 0
    ("prodigy", "prodigy.betas[1]=0"),  # the same
    ("ema", "ema.decay=1"),  # with debias, 0/0
    ("schedule_free_adamw", "schedule_free_adamw.learning_rate=0"),  # the weights are 0/0
    ("scheduled-window", "linear_schedule.end_value=3"),  # a window's length jumps here
    ("project", "sgd.learning_rate=0"),  # the parameters stay on the edge of the set
}
# For these entries, the arguments whose derivative is an error, or None for all.
REFUSED = {"bfloat16-state": ("b1", "b2"), "int8-state": None, "soap": None}


class Number(NamedTuple):
    name: str
    value: float
    check: object

    def ends(self):
        """The ends of its range that are allowed."""
        if isinstance(self.check, Whole):
            return [self.check.low]
        if not isinstance(self.check, Within):
            return [0.0]
        text = self.check.interval
        ends = zip(map(float, text[1:-1].split(",")), (text[0], text[-1]))
        return [end for end, bracket in ends if bracket in "[]"]


def with_numbers(x, replace, name="", check=None, **fixed):
    """`x`, built again with `replace(Number)` for each number, and `fixed` for some arguments."""
    again = functools.partial(with_numbers, replace=replace, **fixed)
    if isinstance(x, optx.chain):
        return optx.chain(*(again(link) for _, link in x.links))
    if isinstance(x, Injected):
        return optx.inject_hyperparams(x.factory)(**again(x.factory(**x.arguments))._fields())
    if isinstance(x, optx.by_path):
        return optx.by_path(again(x.rules, name=name), x.default)
    if isinstance(x, Config):
        arguments = {}
        for key, value in x._fields().items():
            own = check_in(x._declared[key].type, value)
            arguments[key] = again(
                fixed.get(key, value), name=f"{type(x).__name__}.{key}", check=own
            )
        return type(x)(**arguments)
    if isinstance(x, dict):
        return {key: again(value, name=name) for key, value in x.items()}
    if isinstance(x, tuple) and name != "muon.ns_coeffs":  # which shape the program
        return tuple(again(value, name=f"{name}[{i}]") for i, value in enumerate(x))
    is_number = type(x) in (int, float) and not getattr(check, "static", False)
    return replace(Number(name, x, check)) if is_number else x


def numbers_of(tx):
    found = []
    with_numbers(tx, lambda number: found.append(number) or number.value)
    return found


def built(tx, values, **fixed):
    remaining = iter(values)
    return with_numbers(tx, lambda number: next(remaining), **fixed)


def outcome(tx, is_unrolled):
    """One number that depends on all of where a short run ends."""
    params, grads = random_tree(dtype=np.float64), gradients(STEPS, np.float64)

    def step(carry, noise):
        return through_step(tx, jax.tree.map(lambda p, x: 0.3 * p + x, carry[0], noise), *carry), 0

    carry = params, tx.init(params)
    if is_unrolled:
        carry = functools.reduce(lambda carry, noise: step(carry, noise)[0], grads, carry)
    else:
        carry = jax.lax.scan(step, carry, stack(grads))[0]
    ends = jax.tree.leaves((carry[0], optx.eval_params(*carry[::-1])))
    return sum(jnp.sum(jnp.sin(x + i)) for i, x in enumerate(ends))


def variations(tx, numbers):
    """A name, a position and the values: for each number as it is, and at each of its ends."""
    values = [number.value for number in numbers]
    for i, number in enumerate(numbers):
        for value in dict.fromkeys([number.value, *number.ends()]):
            changed = [*values[:i], type(number.value)(value), *values[i + 1 :]]
            try:
                built(tx, changed)
            except ValueError:  # it does not fit with the others
                continue
            yield f"{number.name}={value:g}", i, changed


def nudged(values, i):
    """The step for a finite difference, into the range, and the values one and two steps on."""
    x = values[i]
    step = -1e-6 * x if 0.9 <= x <= 1 else max(1e-4 * abs(x), 1e-8)
    return step, [np.add(values, k * step * (np.arange(len(values)) == i)) for k in (1, 2)]


@pytest.mark.quick("adamw")
@pytest.mark.catalog(where=numbers_of)
def test_arrays_batches_and_derivatives(tx, tags, entry, x64):
    # At its default, Adafactor's first step is exactly at the kink of its clip.
    tx = with_numbers(tx, lambda number: number.value, clipping_threshold=0.9)
    numbers = numbers_of(tx)
    cases = [case for case in variations(tx, numbers) if (entry, case[0]) not in SINGULAR]
    rows = [[x, *nudged(x, i)[1]] for _, i, x in cases]

    def run(values, **fixed):
        # JAX cannot transpose a `scan` whose carry is in host memory.
        return outcome(built(tx, values, **fixed), is_unrolled=tags.offload)

    def on_every_row(function):
        return jax.device_get(jax.jit(jax.vmap(function))(np.reshape(rows, (-1, len(numbers)))))

    refused = REFUSED.get(entry, ())
    has_slope = np.array([refused is not None and not x.name.endswith(refused) for x in numbers])
    if entry in REFUSED:
        with pytest.raises(TypeError, match="cannot be differentiated"):
            on_every_row(jax.grad(run))

    def where_allowed(values):
        return run([x if ok else jax.lax.stop_gradient(x) for x, ok in zip(values, has_slope)])

    values, slopes = on_every_row(jax.value_and_grad(where_allowed))
    # Rounding makes a difference meaningless, so narrow state must have the slope of wide state.
    smooth = on_every_row(functools.partial(run, state_dtype=None)) if tags.narrow_state else values
    tolerance = 0.1 if tags.narrow_state else 2e-3

    @functools.cache
    def with_python_numbers(values):
        with jax.disable_jit():
            return outcome(built(tx, values), is_unrolled=True)

    faults = []
    for k, (name, i, own) in enumerate(cases):
        expected = with_python_numbers(tuple(own))
        if not np.isclose(values[3 * k], expected, 0, tolerance if tags.narrow_state else 1e-8):
            faults.append(f"{name} gives {values[3 * k]} as an array, and {expected} as a number")
        if not has_slope[i] or type(own[i]) is int or math.isinf(own[i]):
            continue
        slope = np.dot([-1.5, 2, -0.5], smooth[3 * k : 3 * k + 3]) / nudged(own, i)[0]
        if not np.isclose(slopes[3 * k, i], slope, tolerance, tolerance / 10):
            faults.append(f"{name} has the derivative {slopes[3 * k, i]}, and not {slope}")
    assert cases and not faults, "\n".join(faults)
