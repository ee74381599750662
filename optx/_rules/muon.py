"""Muon, which makes each weight matrix's momentum orthogonal, and uses AdamW for other leaves.

`routes.py` decides which leaves are matrices, and along which axes. `newton_schulz.py` has the
iteration. This module joins them in three hooks, which the core calls in this order:

    matrices_for_apply   updates the momentum, and cuts it into matrices
    map_matrix           runs the iteration on one matrix, on whichever device the core picks
    apply                reads the results from `h`, and builds the leaf's update
"""

from collections.abc import Mapping
from dataclasses import KW_ONLY
from typing import Annotated, Any, ClassVar

import jax.numpy as jnp
from jax import Array

from optx._arrays.arithmetic import (
    clamp,
    decayed,
    divide_with_eps,
    is_zero,
    norm,
    safe_divide,
    selects_any,
    sqrt,
    square,
)
from optx._arrays.dtypes import largest
from optx._arrays.sharding import full_like
from optx._arrays.slots import Slots
from optx._config.arguments import (
    Decay,
    DeviceMesh,
    Flag,
    LearningRate,
    Mask,
    MomentDtype,
    NonNegative,
    OneOf,
    Positive,
    Rate,
    StateDtype,
    Tree,
    Whole,
    check_storage,
)
from optx._core.rule.arguments import PerLeaf
from optx._core.rule.hooks import Hyper, InitialSlots, Matrices
from optx._core.rule.rule import Rule
from optx._rules import newton_schulz
from optx._rules.adam import first_moment, second_moment
from optx._rules.layers import Shape, is_like_torch, readings
from optx._rules.routes import Route, for_layer, route_for, scanned_layers
from optx._trees.layout import Layout
from optx._trees.leaves import Arrays

_ROUTES = "muon_weight_dimension_numbers"


def _check_ns_dtype(label: str, value: object) -> str | None:
    name = check_storage(label, value)
    if name == "int8":
        raise ValueError(f"{label} must be a floating dtype, such as 'float16', got {value!r}.")
    return name


class muon(Rule):
    """Momentum made orthogonal, matrix by matrix, with AdamW for the other leaves.

        m as in adamw, with decay beta
        X = m/|m|, then ns_steps times:  X = a*X + (b*X*X' + c*(X*X')^2)*X
        p = p*(1 - lr*weight_decay) - lr * sqrt(max(1, outputs/inputs)) * X

    See Jordan et al. 2024, "Muon: An optimizer for hidden layers in neural networks", and Liu et
    al. 2025, arXiv:2502.16982.

    By default the iteration drops to 16 bits on an accelerator, which is about as exact as its
    float32 products are with TF32. It does not do so for float64 or complex leaves, or if you set
    `jax_default_matmul_precision`. On a GPU without TF32, such as a V100, `ns_dtype="float32"` is
    more exact.

    `init` refuses two layouts that it would misread unless you route them: a stack of kernels
    beside a stacked bias or scale, and a `weight` whose `bias` matches its first axis, as torch's
    does.

    `metrics` reports only `learning_rate`. To log `adam_learning_rate` too, use
    `inject_hyperparams`.

    Args:
        learning_rate: A number or a schedule.
        ns_coeffs: `(a, b, c)`, one such triple for each step, `"standard"`, `"dion"`, or
            `"polar_express"` (Amsel et al. 2025, arXiv:2505.16932).
        ns_steps: The number of Newton-Schulz steps.
        beta: The decay of `m`.
        eps: Keeps denominators from zero, in AdamW too.
        weight_decay: As in `adamw`, for the leaves that Muon trains.
        weight_decay_mask: Which of those to decay.
        mu_dtype: Like `state_dtype`, for `m` alone.
        nesterov: Whether momentum looks one step ahead, in AdamW too.
        adaptive: Whether to scale the step by its inner product with `m`. As in Optax, that is one
            number for a whole leaf, even a stack of matrices.
        preconditioning: How `m` is first scaled down: by its `"frobenius"` or `"spectral"` norm,
            its `"schatten"` 4-norm, or row by row (`"aol"`).
        adam_b1: The fallback's `b1`.
        adam_b2: The fallback's `b2`.
        adam_eps_root: The fallback's `eps_root`.
        adam_weight_decay: The fallback's `weight_decay`.
        adam_learning_rate: The fallback's rate, which `set_learning_rate` scales in proportion.
            By default it shares `learning_rate`.
        muon_weight_dimension_numbers: Routes each leaf; a tree, or a function such as `by_path`.
            `"auto"`, the default, is Muon for dense layers, attention and other 2-D leaves, and
            AdamW for embeddings, biases, scales and the rest. `"2d"` is Muon for every 2-D leaf
            and no other, as in Optax. `"adamw"` or `None` is AdamW. `"muon"` takes the last axis as
            the outputs and all others as the inputs, which suits a convolution kernel. `"stacked"`
            does so for each layer along the first axis. Under any of these names, Equinox's layers
            and Flax's attention and `DenseGeneral` are read with their own outputs. `MatrixAxes`,
            or Optax's `MuonDimensionNumbers`, names the axes outright.
        consistent_rms: If given, about the step's root mean square per unit of rate. AdamW's
            is near 0.2.
        state_dtype: `"bfloat16"` or `"int8"` stores the moments in less than float32.
        ns_dtype: The dtype of the iteration. By default float32 on a CPU, float16 on a GPU and
            bfloat16 on a TPU.
        normalize_neurons: NorMuon (arXiv:2510.05491). Divides each output's part of `X` by the root
            of its running mean square, and then restores the norm of `X`.
        neuron_decay: The decay of that mean square. By default it is `beta`.
        cautious_decay: As in `adamw`, for both kinds of leaf.
        mesh: The devices over which to spread the matrices. Needed only if the arrays do not name
            them: when shardings come from `in_shardings` alone, outside `jax.set_mesh`.

    Examples:
        >>> params = {"embed": jnp.ones((9, 4)), "conv": jnp.ones((3, 3, 4, 8))}
        >>> routes = optx.by_path({"embed": "adamw", "conv": "muon"}, default="auto")
        >>> state = optx.muon(0.02, muon_weight_dimension_numbers=routes).init(params)
        >>> state["muon"].slots["nu"]["conv"] is None  # only AdamW keeps a second moment
        True
    """

    learning_rate: LearningRate
    ns_coeffs: Annotated[Any, newton_schulz.check_coefficients] = newton_schulz.STANDARD
    ns_steps: Annotated[int, Whole(1, static=True)] = 5
    beta: Decay = 0.95
    eps: NonNegative = 1e-8
    weight_decay: Rate = 0.0
    weight_decay_mask: Mask = None
    mu_dtype: MomentDtype = None
    _: KW_ONLY
    nesterov: Flag = True
    adaptive: Flag = False
    preconditioning: Annotated[str, OneOf(("frobenius", "spectral", "aol", "schatten"))] = (
        "frobenius"
    )
    adam_b1: Decay = 0.9
    adam_b2: Decay = 0.999
    adam_eps_root: NonNegative = 0.0
    adam_weight_decay: Rate = 0.0
    adam_learning_rate: Rate | None = None
    muon_weight_dimension_numbers: Tree = None
    consistent_rms: Positive | None = None
    state_dtype: StateDtype = None
    ns_dtype: Annotated[Any, _check_ns_dtype] = None
    normalize_neurons: Flag = False
    cautious_decay: Flag = False
    mesh: DeviceMesh = None
    neuron_decay: Decay | None = None

    squares = ("nu", "nu_neuron")
    _other_rates = ("adam_learning_rate",)
    leaf_arguments: ClassVar = {_ROUTES: route_for}

    def _validate(self) -> None:
        if self.neuron_decay is not None and not self.normalize_neurons:
            raise ValueError("muon: neuron_decay has no effect without normalize_neurons=True.")

    def _per_leaf(self, layout: Layout, leaves: Arrays) -> PerLeaf:
        values, known = super()._per_leaf(layout, leaves), readings(layout)
        return values | {_ROUTES: {i: for_layer(x, known[i]) for i, x in values[_ROUTES].items()}}

    def _advice_on_slots(self, found: Mapping[str, Shape], h: Hyper) -> str:
        route = h.muon_weight_dimension_numbers
        rank = len(route.shape)
        if found.get("mu") != route.shape or route.name is None:
            return super()._advice_on_slots(found, h)
        was_muon = "nu" not in found
        if route.name == "auto" and was_muon != route.is_muon and was_muon == (rank == 2):
            return (
                "Optax, and optx before 0.3, give Muon every 2-D leaf and no other. To go on with "
                f"such a run, pass {_ROUTES}='2d', or write '2d' for each 'auto' in your routes, "
                "and restore its checkpoint into the state of that optimizer."
            )
        if "nu_neuron" in found and route.is_muon and route.outputs != (rank - 1,):
            inputs = tuple(range(int(route.name == "stacked"), rank - 1))
            return (
                "An earlier optx took the last axis of this leaf for its outputs. To go on with "
                f"such a run, route it to optx.MatrixAxes(inputs={inputs}, outputs=-1) in "
                f"{_ROUTES}, and restore its checkpoint into the state of that optimizer."
            )
        return super()._advice_on_slots(found, h)

    @staticmethod
    def slots(p: Array, h: Hyper) -> InitialSlots:
        route = h.muon_weight_dimension_numbers
        moment: dict[str, object] = {"mu": (0.0, h.mu_dtype)}
        if not route.is_muon:
            return moment | {"nu": 0.0}
        if h.normalize_neurons:
            return moment | {"nu_neuron": full_like(p.real.sum(route.inputs, keepdims=True), 0)}
        return moment

    @staticmethod
    def matrices_for_apply(g: Array, p: Array, slots: Slots, h: Hyper) -> dict[str, Matrices]:
        route = h.muon_weight_dimension_numbers
        if not route.is_muon:
            return {}
        # Nesterov's two terms can add up to nearly twice the gradient.
        g = jnp.where(jnp.isinf(g), g, clamp(g, largest(g.dtype) / 4))
        h.m = first_moment(g, slots, h.beta, h.t, h.nesterov)
        table = newton_schulz.coefficients(h.ns_coeffs, h.ns_steps)
        precondition = jnp.vectorize(
            lambda m: newton_schulz.precondition(m, h.preconditioning, h.eps, table),
            signature="(i,o)->(i,o),()",
        )
        tasks: dict[str, Matrices] = {}
        for i, (x, unit) in enumerate(map(precondition, route.blocks(route.to_matrices(h.m)))):
            setattr(h, f"unit_{i}", unit)
            tasks[f"x_{i}"] = x, unit[..., None, None]
        return tasks

    @staticmethod
    def matrix_dtype(h: Hyper) -> str:
        return h.ns_dtype or "fast"

    @staticmethod
    def map_matrix(x: tuple[Array, Array], h: Hyper) -> Array:
        return newton_schulz.iterate(*x, newton_schulz.coefficients(h.ns_coeffs, h.ns_steps))

    @staticmethod
    def apply(g: Array, p: Array, slots: Slots, h: Hyper) -> Array:
        route = h.muon_weight_dimension_numbers
        if route.is_muon:
            direction = _muon_direction(route, slots, h)
            direction = decayed(direction, p, h.weight_decay, h.weight_decay_mask, h.cautious_decay)
            return -h.learning_rate * direction
        m = first_moment(g, slots, h.adam_b1, h.t, h.nesterov)
        v = second_moment(g, slots, h.adam_b2, h.t)
        direction = divide_with_eps(m, sqrt(v + h.adam_eps_root) + h.eps, h.eps)
        rate = h.learning_rate if h.adam_learning_rate is None else h.adam_learning_rate
        return -rate * decayed(direction, p, h.adam_weight_decay, cautious=h.cautious_decay)

    def hyperparameters(self) -> dict[str, object]:
        routes = self.muon_weight_dimension_numbers
        default = {_ROUTES: "auto"} if routes is None else {}
        return super().hyperparameters() | default

    @staticmethod
    def check_leaves(leaves: Mapping[str, tuple[Shape, Hyper]]) -> None:
        shapes = {path: shape for path, (shape, _) in leaves.items()}
        routes = {path: h.muon_weight_dimension_numbers for path, (_, h) in leaves.items()}
        misread = [
            path
            for path, (_, h) in leaves.items()
            if _relies_on_outputs_last(routes[path], h) and is_like_torch(path, shapes)
        ]
        if misread:
            path, others = misread[0], len(misread) - 1
            rank, first = len(shapes[path]), int(routes[path].name == "stacked")
            inputs = tuple(range(first + 1, rank)) if rank > first + 2 else -1
            raise ValueError(
                f"muon: {path!r} of shape {shapes[path]}{f', like {others} more,' * bool(others)} "
                "has its outputs before its inputs, as in torch, but would be read as "
                "transposed, which gives the wrong step. Pass muon_weight_dimension_numbers="
                f"optx.by_path({{{path!r}: optx.MatrixAxes(inputs={inputs}, outputs={first}), "
                "...}, default='adamw'), with a pattern for each such weight. To go on with a run "
                "that read it the other way, use MatrixAxes(inputs=0, outputs=1)."
            )
        auto = {path: shapes[path] for path, route in routes.items() if route.is_guess}
        if found := scanned_layers(auto):
            kernel, vector = found
            raise ValueError(
                f"muon: {kernel!r} of shape {auto[kernel]} and {vector!r} of shape {auto[vector]} "
                "look like layers stacked along a first axis, but their shapes cannot prove it, "
                "and the kernel would go to AdamW. Pass muon_weight_dimension_numbers="
                f"optx.by_path({{{kernel!r}: 'stacked', ...}}, default='adamw'), with a pattern "
                f"for each such kernel. If {vector!r} is a matrix, route it to 'muon', which also "
                "restores a run that trained it so."
            )

    @staticmethod
    def describe_leaf(h: Hyper) -> list[str]:
        route = h.muon_weight_dimension_numbers
        if route.is_muon:
            decays = selects_any(h.weight_decay_mask) and not is_zero(h.weight_decay)
            is_plain = route.name is not None and route.outputs == (1,) and len(route.shape) == 2
            reading = [] if is_plain else [f"reads {route.describe()} in"]
            return ["trains with Muon", *reading, *["decays"] * decays]
        return ["trains with AdamW", *["decays"] * (not is_zero(h.adam_weight_decay))]


def _relies_on_outputs_last(route: Route, h: Hyper) -> bool:
    """Whether a route takes the last axis for the outputs, and the step depends on that."""
    if not route.is_muon or route.name is None or route.outputs != (len(route.shape) - 1,):
        return False
    inputs, outputs = route.sides(route.shape)
    is_scaled_by_outputs = inputs != outputs and h.consistent_rms is None
    return len(route.inputs) > 1 or h.normalize_neurons or is_scaled_by_outputs


def _muon_direction(route: Route, slots: Slots, h: Hyper) -> Array:
    """Scales the orthogonal matrices that `map_matrix` made, and gives them the leaf's shape."""
    blocks = [
        getattr(h, f"x_{i}") * getattr(h, f"unit_{i}")[..., None, None]
        for i in range(len(route.split) or 1)
    ]
    if h.normalize_neurons:
        blocks = _normalize_neurons(blocks, route, slots, h)
    if h.adaptive:
        momenta = route.blocks(route.to_matrices(h.m))
        blocks = [x * jnp.sum(m.conj() * x) for x, m in zip(blocks, momenta)]
    return route.from_blocks([_scale_for_shape(x, h) * x for x in blocks], h.m.shape)


def _scale_for_shape(x: Array, h: Hyper) -> Array:
    """The factor that lets matrices of different shapes share one learning rate."""
    inputs, outputs = (jnp.asarray(side, x.real.dtype) for side in x.shape[-2:])
    if h.consistent_rms is None:
        return jnp.sqrt(jnp.maximum(1, outputs / jnp.maximum(inputs, 1)))
    return h.consistent_rms * jnp.sqrt(jnp.maximum(inputs, outputs))


def _normalize_neurons(blocks: list[Array], route: Route, slots: Slots, h: Hyper) -> list[Array]:
    """NorMuon: divides each output's column by its running size, and restores the block's norm.

    The block's norms before and after both follow from the norms of its columns, so the block is
    read only once to find them.
    """
    lengths, inputs = [norm(x, -2) for x in blocks], max(blocks[0].shape[-2], 1)
    newest = square(route.from_blocks(lengths, slots.nu_neuron.shape)) / inputs
    decay = h.beta if h.neuron_decay is None else h.neuron_decay
    # A correction for the start at zero would cancel when the norm is restored.
    mean_square = route.to_matrices(slots.update_moment("nu_neuron", newest, decay))
    factors = route.blocks(safe_divide(1, sqrt(mean_square) + h.eps, 0))
    return [
        x * (factor * safe_divide(norm(length, -1), norm(length * factor, -1), 0))
        for x, length, factor in zip(blocks, lengths, factors)
    ]
