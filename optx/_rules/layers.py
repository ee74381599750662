"""Recognises the layers of Flax and Equinox, for the rules that must know what an axis means.

A shape alone does not say. Three axes may be a convolution, a stack of dense layers, or a
projection to several heads. Equinox's layers are known by their classes. Flax hands over only
nested dicts, so its layers are known by their names, and by shapes that agree with those.
"""

import collections
import functools
import re
import sys
from collections.abc import Iterator, Mapping
from typing import Literal, NamedTuple, TypeAlias

import jax

from optx._trees.layout import Layout
from optx._trees.leaves import Path, all_nodes, is_array, is_none, is_trainable, prefixes

Shape: TypeAlias = tuple[int, ...]

_TABLE = re.compile(r"(.*_)?embeddings?")
_TO_HEADS = re.compile(r"w?(q|k|v|query|key|value)(_proj)?")
_FROM_HEADS = re.compile(r"w?(o|out|output)(_proj)?")

_EQUINOX_PRODUCTS = {"Linear", "GRUCell", "LSTMCell", "Conv", "ConvTranspose"}
_EQUINOX_NORMS = {"LayerNorm", "RMSNorm", "GroupNorm", "BatchNorm", "WeightNorm"}


class Reading(NamedTuple):
    """What is known about a leaf. The defaults are what Flax does with most kernels."""

    # None means that the leaf was not recognised, although it may be in a stack that was.
    # A "vector" is the bias or the scale of a known layer, and a "loose vector" is only named so.
    kind: Literal["dense", "convolution", "table", "vector", "loose vector"] | None = None
    stack: int = 0  # the number of leading axes that index layers
    outputs: int = 1  # the number of axes that index outputs
    outputs_first: bool = False
    is_equinox: bool = False

    def axes(self, rank: int) -> tuple[tuple[int, ...], tuple[int, ...]]:
        """The axes of the inputs, and those of the outputs."""
        own, count = tuple(range(self.stack, rank)), self.outputs
        return (own[count:], own[:count]) if self.outputs_first else (own[:-count], own[-count:])


def shapes_by_path(layout: Layout) -> dict[str, Shape]:
    """The shape of each array that can be trained."""
    arrays = layout.select(lambda x: is_array(x) and is_trainable(x))
    return {"/".join(layout.paths[i]): x.shape for i, x in arrays.items()}


def readings(layout: Layout) -> list[Reading]:
    """A reading for each leaf. It looks at the whole model, whichever part of it a rule has."""
    # Joining and splitting gives a flattened dict, with keys like "out/kernel", its usual paths.
    paths = [tuple("/".join(path).split("/")) for path in layout.paths]
    shapes = {tuple(path.split("/")): x for path, x in shapes_by_path(layout).items() if x}
    found = {path: _by_name(path, shapes) for path in shapes} | dict(_attention(shapes))
    for path in shapes:
        if path[-1] == "bias" and found.get((*path[:-1], "kernel"), Reading()).kind == "dense":
            found[path] = Reading("vector")
    for path, holder in zip(paths, _holders(layout)):
        if path in shapes and (reading := _equinox(holder, path[-1], shapes[path])) is not None:
            found[path] = reading
    found = _with_stacks(found, shapes)
    return [found.get(path, Reading()) for path in paths]


def is_like_torch(path: str, shapes: Mapping[str, Shape]) -> bool:
    """Whether a leaf is named `weight`, and its bias says that the outputs come first."""
    parent, slash, name = path.rpartition("/")
    bias, shape = shapes.get(parent + slash + name.replace("weight", "bias", 1)), shapes[path]
    return name.startswith("weight") and bias == shape[:1] != shape[-1:]


def _by_name(path: Path, shapes: Mapping[Path, Shape]) -> Reading:
    name, shape = path[-1], shapes[path]
    if _TABLE.fullmatch(name):
        return Reading("table")
    if name in ("bias", "scale"):
        return Reading("loose vector")
    if name != "kernel":
        return Reading()
    # A `DenseGeneral` has a bias shaped like its outputs. In a stack, both begin with its height.
    bias = shapes.get((*path[:-1], "bias"), ())
    if 1 < len(bias) < len(shape) and shape[-len(bias) :] == bias and bias[0] != shape[0]:
        return Reading("dense", outputs=len(bias))
    return Reading("dense" if len(shape) == 2 else None)


def _attention(shapes: Mapping[Path, Shape]) -> Iterator[tuple[Path, Reading]]:
    """The kernels of Flax's attention: `(features, heads, size)` in, `(heads, size, features)` out.

    The heads must agree on both sides, since stacked dense layers may have the same names and rank.
    """
    modules: dict[Path, dict[Path, Shape]] = collections.defaultdict(dict)
    for path, shape in shapes.items():
        if len(path) > 1 and path[-1] == "kernel" and len(shape) > 2:
            modules[path[:-2]][path] = shape
    for kernels in modules.values():
        inward = {path: x for path, x in kernels.items() if _TO_HEADS.fullmatch(path[-2])}
        for path, shape in kernels.items():
            stack, heads = shape[:-3], shape[-3:-1]
            is_fed = any((x[:-3], x[-2:]) == (stack, heads) for x in inward.values())
            if is_fed and _FROM_HEADS.fullmatch(path[-2]):
                yield path, Reading("dense", len(stack))
                alike = (k for k, x in inward.items() if x[:-3] == stack)
                yield from ((k, Reading("dense", len(stack), outputs=2)) for k in alike)


def _holders(layout: Layout) -> list[object]:
    """For each leaf, the node that holds it. There are none to look at without Equinox."""
    if "equinox" not in sys.modules:
        return []
    nodes = all_nodes(layout.tree, is_none)
    return [nodes[keys[:-1]] for keys, _ in jax.tree.leaves_with_path(layout.tree, is_none)]


def _equinox(layer: object, name: str, shape: Shape) -> Reading | None:
    classes = {x.__name__ for x in type(layer).__mro__ if x.__module__.startswith("equinox.nn")}
    is_weight = name.startswith("weight")
    if is_weight and "Embedding" in classes:
        return Reading("table", len(shape) - 2, is_equinox=True)
    if classes & _EQUINOX_NORMS or (classes and name.startswith("bias")):
        return Reading("vector", is_equinox=True)
    if not classes or not is_weight:
        return None
    reading = Reading(outputs_first=True, is_equinox=True)
    if not classes & _EQUINOX_PRODUCTS:  # the user's own subclass, such as of `StatefulLayer`
        return reading
    window = getattr(layer, "num_spatial_dims", 0)
    stack = max(len(shape) - 2 - window, 0)
    return reading._replace(kind="convolution" if window else "dense", stack=stack)


def _with_stacks(found: dict[Path, Reading], shapes: Mapping[Path, Shape]) -> dict[Path, Reading]:
    """Spreads what a stacked layer shows to the whole block that was stacked with it.

    That block is the largest branch around the layer in which every leaf begins with the same axes.
    """
    branches = collections.defaultdict(list)
    for path in shapes:
        for prefix in prefixes(path):
            branches[prefix].append(path)

    @functools.cache
    def is_stacked(branch: Path, heights: Shape) -> bool:
        return all(
            shapes[path][: len(heights)] == heights
            and (found[path].kind not in ("dense", "convolution") or found[path].stack > 0)
            for path in branches[branch]
        )

    blocks = set()
    for path, reading in found.items():
        if heights := shapes[path][: reading.stack]:
            block = next((x for x in prefixes(path) if is_stacked(x, heights)), path)
            blocks.add((block, reading.stack))
    spread = dict(found)
    for block, stack in sorted(blocks, key=lambda x: x[1]):  # so that the deepest stack wins
        for path in branches[block]:
            if not found[path].stack:
                spread[path] = found[path]._replace(stack=stack)
    return spread
