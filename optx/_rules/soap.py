"""SOAP, which runs AdamW on gradients that are rotated into a slowly changing basis.

For each axis of a leaf it keeps a Gram matrix of the gradients, `gram_<axis>`, and that matrix's
approximate eigenvectors, `basis_<axis>`. `apply` runs on every step. Every few steps the core also
calls `matrices_for_refresh`, `map_matrix` and `refresh_slots`, in that order, to renew the bases.
"""

from dataclasses import KW_ONLY
from typing import Any, TypeAlias

import jax.numpy as jnp
from jax import Array, lax

from optx._arrays.arithmetic import (
    decayed,
    divide_with_eps,
    refusing_derivative,
    safe_divide,
    sqrt,
    square,
    update_moment,
)
from optx._arrays.branching import branch
from optx._arrays.slots import Slots
from optx._config.arguments import (
    Decay,
    DeviceMesh,
    Flag,
    Mask,
    NonNegative,
    Period,
    Rate,
    Size,
    StateDtype,
)
from optx._core.rule.hooks import Hyper, InitialSlots
from optx._core.rule.rule import Rule
from optx._rules.adam import first_moment, second_moment

Axes: TypeAlias = tuple[int, int] | tuple[list[int], list[int]]

# For each `state_dtype`, the largest relative gap between two neighbouring values.
_SPACING = {"bfloat16": 2.0**-7, "int8": 2.0**-3}


def _preconditioned(x: Array, h: Hyper) -> list[int]:
    """The axes of `x` that get a basis. A vector has none."""
    sizes = x.shape if x.ndim > 1 else ()
    return [axis for axis, size in enumerate(sizes) if 1 < size <= h.max_precond_dim]


def _product(x: Array, y: Array, axes: Axes = (1, 0)) -> Array:
    """`tensordot` in full float32, since by default an accelerator rounds the operands.

    That would leak large directions into those where `v` is tiny, and the step divides by `v`.
    """
    return jnp.tensordot(x, y, axes, precision=lax.Precision.HIGHEST)


def _along(x: Array, axis: int, matrix: Array) -> Array:
    """Multiplies each row of `x` that runs along `axis` by `matrix`."""
    if axis == 0:
        return _product(matrix, x, (0, 0))
    return jnp.moveaxis(_product(x, matrix, (axis, 0)), -1, axis)


class soap(Rule):
    """AdamW in the eigenbasis of Shampoo's preconditioner (Vyas et al. 2024, arXiv:2409.11321).

        m = b1*m + (1-b1)*G
        v = b2*v + (1-b2)*(QL' G QR)^2
        p = p*(1 - lr*weight_decay) - lr * QL (QL' m QR / (sqrt(v) + eps)) QR'     m, v corrected
        L = b2*L + (1-b2)*G G';   R = b2*R + (1-b2)*G' G

    `QL` and `QR` start as the identity, so the first step is AdamW's. After it they become the
    eigenvectors of `L` and `R`; every `precondition_frequency` steps from then on, `QL` becomes
    the Q factor of `L QL`, and likewise `QR`. `v` is carried into each new basis as a variance.
    Leaves with more axes get a basis for each; vectors get plain AdamW. If a factorisation fails,
    the old basis stays.

    `jax.grad` cannot follow the gradients into its bases, and raises an error.

    This departs from the paper in two ways. The bases change one step later, so that each serves
    for the same number of steps. And the paper leaves `v` as it is in a new basis, which would
    divide one direction by the second moment of another.

    Its products are always in full float32, which is slower on an accelerator. Rounded operands
    would leak large directions into those that it divides by a tiny `v`. For a TPU, expect large
    matrices to be slow to compile.

    On a mesh the bases start replicated. To keep them so, give `jit` the `out_shardings` from
    `state_shardings`.

    Args:
        b2: The decay of `v`, `L` and `R`.
        precondition_frequency: The number of steps between changes of basis.
        max_precond_dim: Longer axes keep the identity. An axis of length `n` costs `2*n*n`
            float32 numbers.
        state_dtype: `"bfloat16"` or `"int8"` stores `m` and `v` in less than float32. In directions
            where rounding would swamp `m`, the newest gradient stands in for it.
        mesh: As in `muon`, for the changes of basis. The other arguments are those of `adamw`.

    Examples:
        >>> state = optx.soap(3e-3, max_precond_dim=100).init(jnp.ones((5000, 64)))
        >>> {name: slot.shape for name, slot in state["soap"].slots.items()}
        {'basis_1': (64, 64), 'gram_1': (64, 64), 'mu': (5000, 64), 'nu': (5000, 64)}
    """

    learning_rate: Rate
    b1: Decay = 0.95
    b2: Decay = 0.95
    eps: NonNegative = 1e-8
    weight_decay: Rate = 0.01
    mask: Mask = None
    _: KW_ONLY
    precondition_frequency: Period = 10
    max_precond_dim: Size = 4096
    state_dtype: StateDtype = None
    cautious_decay: Flag = False
    mesh: DeviceMesh = None

    refresh_slots_every = "precondition_frequency"
    has_temporaries = True

    @staticmethod
    def slots(p: Array, h: Hyper) -> InitialSlots:
        slots: dict[str, Any] = {"mu": 0.0, "nu": 0.0}
        for axis in _preconditioned(p, h):
            # Tied to `p`, so that under shard_map it varies from device to device as `p` does.
            eye = jnp.where(False, p.sum(), jnp.eye(p.shape[axis], dtype=p.dtype))
            slots |= {f"gram_{axis}": jnp.zeros_like(eye), f"basis_{axis}": eye}
        return slots

    @staticmethod
    def apply(g: Array, p: Array, slots: Slots, h: Hyper) -> Array:
        bases = {axis: slots[f"basis_{axis}"] for axis in _preconditioned(g, h)}
        m, rotated = first_moment(g, slots, h.b1, h.t), g
        for axis, basis in bases.items():
            m, rotated = _along(m, axis, basis.conj()), _along(rotated, axis, basis.conj())
        v = second_moment(rotated, slots, h.b2, h.t)
        if bases and h.state_dtype in _SPACING and not jnp.iscomplexobj(g):
            m = _denoised(m, rotated, v, bases, h)
        direction = divide_with_eps(m, sqrt(v) + h.eps, h.eps)
        for axis, basis in bases.items():
            direction = _along(direction, axis, basis.T)
            others = [other for other in range(g.ndim) if other != axis]
            gram = _product(g, g.conj(), (others, others))
            slots[f"gram_{axis}"] = update_moment(slots[f"gram_{axis}"], gram, h.b2)
        return -h.learning_rate * decayed(direction, p, h.weight_decay, h.mask, h.cautious_decay)

    @staticmethod
    def matrices_for_refresh(slots: Slots, h: Hyper) -> dict[str, Any]:
        axes = _preconditioned(slots.nu, h)
        pairs = {f"basis_{a}": (slots[f"basis_{a}"], slots[f"gram_{a}"]) for a in axes}
        return refusing_derivative(
            pairs,
            "soap cannot be differentiated, since eigenvectors have no derivative where their "
            "eigenvalues coincide. Use muon or adamw, or stop the gradient of the step's inputs.",
        )

    @staticmethod
    def map_matrix(x: tuple[Array, Array], h: Hyper) -> Array:
        basis, gram = x
        # A factorisation squares the entries again. A power of two keeps that in range, exactly.
        _, exponent = jnp.frexp(jnp.max(gram.diagonal().real))
        gram *= jnp.ldexp(jnp.ones((), gram.real.dtype), jnp.clip(-exponent, -126, 126))
        new = branch(
            h.t == 1,
            lambda: jnp.linalg.eigh(gram)[1][:, ::-1],
            lambda: jnp.linalg.qr(_product(gram, basis))[0],
        )
        # JAX reports a factorisation that did not converge as NaN.
        return jnp.where(jnp.isfinite(new).all(), new, basis)

    @staticmethod
    def refresh_slots(slots: Slots, h: Hyper) -> None:
        nu = slots.nu
        for axis in _preconditioned(nu, h):
            old, new = slots[f"basis_{axis}"], getattr(h, f"basis_{axis}")
            overlap = _product(old.T.conj(), new)
            slots[f"basis_{axis}"], nu = new, _along(nu, axis, square(overlap))
        slots.nu = nu


def _denoised(m: Array, g: Array, v: Array, bases: dict[int, Array], h: Hyper) -> Array:
    """Replaces the rotated `m` by the rotated `g` wherever `m` is mostly rounding error.

    `m` is rounded in the parameter's own basis. Rotating it spreads the error of its large elements
    into directions in which `v` is tiny, and there the step is that error over almost nothing.
    """
    noise = v
    # Rotate `v` back to get each stored element's mean square, which sets its rounding error. Then
    # rotate that error forwards again.
    for axis, basis in bases.items():
        noise = _along(noise, axis, square(basis).T)
    for axis, basis in bases.items():
        noise = _along(noise, axis, square(basis))
    # One rounding adds a variance of about a twelfth of the gap squared, and `m` sums many of them.
    noise *= _SPACING[h.state_dtype] ** 2 / (12 * (1 - h.b1**2))
    trust = lax.stop_gradient(safe_divide(v, v + 4 * noise, 1))
    # `g` needs no scaling to stand in for `m`, since over many steps both have the same sum.
    return trust * m + (1 - trust) * g
