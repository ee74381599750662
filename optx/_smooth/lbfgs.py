"""Limited-memory BFGS, with or without bounds."""

from dataclasses import KW_ONLY
from typing import Annotated, Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from optx._arrays.counters import at_step
from optx._arrays.dtypes import scalar_dtype
from optx._arrays.sharding import full_like
from optx._config.arguments import Flag, LearningRate, Tree, Whole
from optx._smooth.bounded import Compact, Dense, Pairs, bounded_direction
from optx._smooth.bounds import bounds_by_leaf, check_bounds
from optx._smooth.method import Memory, QuasiNewton, Secant, descent, secant_scale
from optx._smooth.vectors import Box, Vector, each, row_of
from optx._trees.layout import Layout
from optx._trees.leaves import Arrays, map_leaves


class lbfgs(QuasiNewton):
    """L-BFGS, or with `bounds` L-BFGS-B (Byrd, Lu, Nocedal and Zhu, 1995), with a line search.

    It is for a loss that is smooth and has no noise. Run it with `minimize` or `make_step`, or pass
    `step` the loss as `value=` and its function as `value_fn=`. No step raises the loss. If the
    search finds no lower point, the parameters stay, `metrics` reports `failed`, and the next step
    starts afresh from the gradient.

    The search steps back from a loss that is NaN or infinite. It cannot be differentiated. On an
    accelerator it takes matrix products in full precision, unless you have set
    `jax.default_matmul_precision`, so compute your own `value=` in that precision too.

    `freeze`, `skip_nonfinite` and `ema` may join it in a chain. A link that changes the gradient or
    the step, such as a clip or weight decay, is an error. Under `pmap` or `shard_map`, use
    `make_step` with its `axis_name`.

    Equal bounds fix an element. Crossed ones are an error, or give NaN if they are JAX arrays. The
    pair for each element that SciPy's `minimize` takes is an error.

    Args:
        learning_rate: The first step that each search tries, as a multiple of L-BFGS's own.
        memory_size: How many steps it remembers. Each takes twice the parameters' memory.
        scale_init_precond: Whether to scale the direction by the latest curvature.
        bounds: `(lower, upper)`. Each is a number, an array, or a prefix of the parameters' tree,
            with infinities for no bound. A list of numbers may stand for an array. From outside
            them, a step only moves to the nearest bound.

    Examples:
        >>> tx = optx.lbfgs(bounds=(0.0, 2.0))
        >>> loss = lambda x: jnp.sum((x - jnp.array([-1.0, 1.0, 3.0])) ** 2)
        >>> print(optx.minimize(loss, jnp.zeros(3), tx).params.round(4))
        [0. 1. 2.]
    """

    learning_rate: LearningRate = None
    memory_size: Annotated[int, Whole(1, static=True)] = 10
    scale_init_precond: Flag = True
    _: KW_ONLY
    bounds: Annotated[tuple[Tree, Tree], check_bounds] | None = None

    def _empty(self, params: Arrays) -> tuple[dict[str, Arrays], Array]:
        def stack(p: Array) -> Array:
            zeros = full_like(p, 0)
            return jax.vmap(lambda: zeros, axis_size=self.memory_size)()

        # The curvature is `s·y` for each pair, and then the latest `s·y / y·y`.
        curvature = jnp.zeros(self.memory_size + 1, scalar_dtype(params.values()))
        return {name: map_leaves(stack, params) for name in "sy"}, curvature

    def _first_trial(self, steps: Array) -> Any:
        rate = 1.0 if self.learning_rate is None else self.learning_rate
        return at_step("lbfgs: learning_rate", rate, steps, float)

    def _bounds(self, layout: Layout, params: Arrays) -> list[Arrays] | None:
        return None if self.bounds is None else bounds_by_leaf(self.bounds, layout, params)

    def _direction(self, memory: Memory, grad: Vector, room: Box | None) -> Vector:
        pairs = Pairs(memory.pairs["s"], memory.pairs["y"], memory.curvature[:-1], memory.age)
        scale, units = jnp.ones((), grad.dtype), None
        if self.scale_init_precond:
            scale, units = self._scale(memory, descent(grad, room)), memory.units
        if room is None:
            return _two_loops(pairs, scale, units, grad * -1)
        form = Dense if grad.size <= 2 * self.memory_size else Compact
        if units is None:
            return bounded_direction(form(pairs, 1 / scale), grad, room, scale)
        per_unit = each(jnp.reciprocal, units)
        pairs = pairs._replace(s=_rows_times(pairs.s, per_unit), y=_rows_times(pairs.y, units))
        room = Box(room.lower * per_unit, room.upper * per_unit)
        return bounded_direction(form(pairs, 1 / scale), grad * units, room, scale) * units

    def _scale(self, memory: Memory, down: Vector) -> Array:
        """What fits the latest pair, or with nothing to go by, what gives a step of one unit."""
        latest = memory.curvature[-1]
        if memory.units is not None:
            row = (memory.age - 1) % self.memory_size
            y = memory.pairs["y"][row] * memory.units
            latest = secant_scale(y, row_of(memory.curvature, row))
        scale = jnp.where(memory.age > 0, latest, 1 / memory.in_units(down).norm())
        return jnp.where(jnp.isfinite(scale), scale, 1)

    def _learn(self, memory: Memory, secant: Secant) -> Memory:
        size = self.memory_size
        # A pair that cannot be used gets a row past the end, so that writing it does nothing.
        row = jnp.where(secant.is_usable, lax.rem(memory.age, jnp.int32(size)), size + 1)

        def put(stack: Array, x: Array) -> Array:
            return stack.at[row].set(x, mode="drop")

        pairs = {k: each(put, memory.pairs[k], x) for k, x in (("s", secant.s), ("y", secant.y))}
        curvature = jnp.where(jnp.arange(size + 1) == row, secant.sy, memory.curvature)
        is_last = secant.is_usable & (jnp.arange(size + 1) == size)
        return memory._replace(pairs=pairs, curvature=jnp.where(is_last, secant.scale, curvature))


def _rows_times(stack: Vector, v: Vector) -> Vector:
    return each(lambda rows, x: rows * x[None], stack, v)


def _two_loops(pairs: Pairs, scale: Array, units: Vector | None, v: Vector) -> Vector:
    """The inverse Hessian times `v` (Nocedal, 1980)."""
    size, rows = len(pairs.sy), jnp.arange(len(pairs.sy))
    newest, oldest = pairs.age - 1, jnp.maximum(pairs.age - size, 0)

    def back(i: Array, carry: tuple[Vector, Array]) -> tuple[Vector, Array]:
        (q, alphas), row = carry, lax.rem(newest + oldest - i, jnp.int32(size))
        alpha = (pairs.s[row] @ q) / row_of(pairs.sy, row)
        return q - pairs.y[row] * alpha, jnp.where(rows == row, alpha, alphas)

    q, alphas = lax.fori_loop(oldest, pairs.age, back, (v, pairs.sy))

    def forth(i: Array, r: Vector) -> Vector:
        row = lax.rem(i, jnp.int32(size))
        return r + pairs.s[row] * (row_of(alphas, row) - (pairs.y[row] @ r) / row_of(pairs.sy, row))

    q = q * scale if units is None else q * units * scale * units
    return lax.fori_loop(oldest, pairs.age, forth, q)
