"""The Newton-Schulz iteration, which moves a matrix's singular values towards 1.

A step with coefficients `(a, b, c)` is `X = Z X`, where `Z = aI + bR + cR^2` and `R = X X'`. It
maps each singular value `s` to `a*s + b*s^3 + c*s^5`.

For a long matrix, several steps can be taken on the small `R` alone, since the next `R` is `Z R Z`.
The product of the `Z`s then meets `X` once. This is Gram Newton-Schulz (Dao AI Lab).
"""

import functools
import math
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from optx._arrays.arithmetic import norm, safe_divide
from optx._arrays.norm import branchless_norm
from optx._config.arguments import OneOf, is_traced

Triple: TypeAlias = tuple[float, float, float]
Table: TypeAlias = tuple[Triple, ...]

STANDARD: Triple = (3.4445, -4.7750, 2.0315)
_DION: Table = (
    (4.0848, -6.8946, 2.9270),
    (3.9505, -6.3029, 2.6377),
    (3.7418, -5.5913, 2.3037),
    (2.8769, -3.1427, 1.2046),
    (2.8366, -3.0525, 1.2012),
)
# From Algorithm 1 of Amsel et al. 2025, arXiv:2505.16932. The last row serves for all later steps.
_POLAR_EXPRESS: Table = (
    (8.28721201814563, -23.595886519098837, 17.300387312530933),
    (4.107059111542203, -2.9478499167379106, 0.5448431082926601),
    (3.9486908534822946, -2.908902115962949, 0.5518191394370137),
    (3.3184196573706015, -2.488488024314874, 0.51004894012372),
    (2.300652019954817, -1.6689039845747493, 0.4188073119525673),
    (1.891301407787398, -1.2679958271945868, 0.37680408948524835),
    (1.8750014808534479, -1.2500016453999487, 0.3750001645474248),
    (1.875, -1.25, 0.375),
)
_POLAR_EXPRESS_MARGIN = 1.01

# Steps on `R` alone never correct its rounding error, which grows with the square of the product of
# their `a`s. Up to this product, float16 stays accurate. It allows three standard steps.
_MAX_GRAM_GROWTH = 42
# The iterate is scaled so that its largest singular value ends near this, a quarter of the largest
# float16.
_PEAK = 2.0**14


def check_coefficients(label: str, value: object) -> Triple | Table | str:
    if isinstance(value, str):
        name = OneOf(("standard", "dion", "polar_express"))(label, value)
        return STANDARD if name == "standard" else _DION if name == "dion" else name
    if any(map(is_traced, jax.tree.leaves(value))):
        raise TypeError(
            f"{label} shape the compiled iteration, so they cannot be traced. Pass Python numbers; "
            "under inject_hyperparams, list them in static_args."
        )
    table = np.asarray(value, float)
    if table.ndim not in (1, 2) or table.shape[-1] != 3 or not np.isfinite(table).all():
        raise ValueError(f"{label} must be three numbers, or three for each step, got {value!r}.")
    return tuple(table.tolist()) if table.ndim == 1 else tuple(map(tuple, table.tolist()))


def coefficients(checked: Any, steps: int) -> Table:
    """One triple for each step. Of a table that is too long, the last rows count, as in Optax."""
    if checked == "polar_express":
        return tuple(map(_polar_express, range(steps)))
    return checked[-steps:] if np.ndim(checked) == 2 else (checked,) * steps


def _polar_express(step: int) -> Triple:
    if step >= len(_POLAR_EXPRESS) - 1:
        return _POLAR_EXPRESS[-1]
    # As in the paper, each step shrinks its input a little, so that rounding cannot carry a value
    # out of the range on which the polynomial is bounded. The first input is shrunk twice.
    margin = _POLAR_EXPRESS_MARGIN ** (2 if step == 0 else 1)
    a, b, c = _POLAR_EXPRESS[step]
    return a / margin, b / margin**3, c / margin**5


def precondition(m: Array, kind: str, eps: ArrayLike, table: Table) -> tuple[Array, Array]:
    """Scales `m` down until no singular value is over 1, and returns it as `x` and `unit`.

    The scaled matrix is `x * unit`. The unit is chosen so that `x` stays well within the range of
    float16 throughout the iteration, however small `m` is.
    """
    size = branchless_norm(m)
    m, rescale = m * size.rescale, size.rescale  # now its squares are in range
    if kind in ("frobenius", "spectral"):
        bound = size.scaled if kind == "frobenius" else jnp.linalg.norm(m, ord=2)
        factor = safe_divide(1, bound + eps * rescale, 0)
    else:
        to_unit_norm = safe_divide(1, size.scaled, 1)
        floor = eps * (rescale * to_unit_norm) * (rescale * to_unit_norm)
        factor = to_unit_norm * _by_gram(m * to_unit_norm, kind, floor)
    largest = lax.stop_gradient(jnp.max(factor) * size.scaled)
    unit = jnp.clip(largest * min(_growth(table), 2.0**64), 2.0**-40, 2) / _PEAK
    return m * (factor / unit), unit


def _by_gram(x: Array, kind: str, floor: Array) -> Array:
    """A factor that brings the singular values of `x` below 1, from a bound on its Gram matrix.

    For "schatten" it is one number. For "aol" there is one for each row, or each column if `x` is
    tall.
    """
    gram = x.T.conj() @ x if _is_tall(x) else x @ x.T.conj()
    axis = 0 if _is_tall(x) else 1
    bound = norm(gram) if kind == "schatten" else jnp.abs(gram).sum(axis, keepdims=True)
    bound = jnp.maximum(bound, floor)
    return jnp.where(bound > 0, lax.rsqrt(jnp.where(bound > 0, bound, 1)), 0)


def iterate(x: Array, unit: Array, table: Table) -> Array:
    """Runs the steps on the matrix `x * unit`, in the dtype of `x`. The result is in that unit."""
    # bfloat16 is too coarse for steps on `R`, and below this aspect they save little or nothing.
    on_gram = max(x.shape) >= 2 * min(x.shape) and x.dtype != jnp.bfloat16
    dtype, wide = x.dtype, jnp.result_type(x, unit)
    identity = jnp.eye(min(x.shape), dtype=wide)

    def product(left: Array, right: Array) -> Array:
        return jnp.matmul(left, right, preferred_element_type=wide)

    for run in _runs(table) if on_gram else [(triple,) for triple in table]:
        gram = product(x.T.conj(), x) if _is_tall(x) else product(x, x.T.conj())
        r, factors = (unit * unit * gram).astype(dtype), []
        for index, (a, b, c) in enumerate(run):
            z = (a * identity + b * r.astype(wide) + c * product(r, r)).astype(dtype)
            factors.append(z)
            if index < len(run) - 1:
                r = z @ (r @ z)
        q = functools.reduce(jnp.matmul, reversed(factors))
        x = x @ q.T.conj() if _is_tall(x) else q @ x
    return x


def _is_tall(x: Array) -> bool:
    return x.shape[0] > x.shape[1]


def _growth(table: Table) -> float:
    """The most by which these steps can multiply a small singular value."""
    return math.prod(max(abs(a), 1) for a, _, _ in table)


def _runs(table: Table) -> list[Table]:
    """Splits the steps into runs, each of which computes `R` from `X` only once.

    Runs are filled from the end, so that the first, whose errors matter most, is the shortest.
    """
    start = len(table) - 1
    while start > 0 and _growth(table[start - 1 :]) <= _MAX_GRAM_GROWTH:
        start -= 1
    return [*_runs(table[:start]), table[start:]] if table else []
