"""What a loss may call to make its step cheaper."""

from collections.abc import Callable
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from optx._arrays.indexing import looked_up
from optx._arrays.scopes import Mark, scope
from optx._config.arguments import Tree
from optx._parts.rows import checked_indices

Carry = TypeVar("Carry")


def scan_layers(
    block: Callable[[Carry, Tree], tuple[Carry, Tree]], carry: Carry, layers: Tree
) -> tuple[Carry, Tree]:
    """`lax.scan(block, carry, layers)`, with each layer's work redone in the backward pass.

    It keeps only each layer's input. `make_step` treats it like any other scan.

    Args:
        block: A function from `(carry, layer)` to `(carry, output)`. The output may be `None`.
        carry: What goes into the first layer.
        layers: A tree of arrays with an entry for each layer along their first axis: parameters,
            and anything else, such as keys for dropout. Other leaves, such as the activation
            function of an Equinox module, go to every layer as they are.

    Returns:
        The last layer's carry, and the stacked outputs.

    Examples:
        >>> x, _ = optx.scan_layers(lambda x, w: (x * w, None), 1.0, jnp.array([2.0, 3.0]))
        >>> print(x)
        6.0
    """
    leaves, structure = jax.tree.flatten(layers)
    stacks = {i: x for i, x in enumerate(leaves) if hasattr(x, "shape")}
    if not stacks:
        raise ValueError("scan_layers: layers has no arrays. Stack them along a first axis.")

    def one_layer(carry: Carry, arrays: dict[int, Array]) -> tuple[Carry, Tree]:
        layer = jax.tree.unflatten(structure, (arrays.get(i, x) for i, x in enumerate(leaves)))
        result = block(carry, layer)
        if not isinstance(result, tuple | list) or len(result) != 2:
            raise TypeError(
                f"scan_layers: block must return (carry, output), got one {type(result).__name__}. "
                "If it has no output, return (carry, None)."
            )
        return result

    return lax.scan(jax.checkpoint(one_layer, prevent_cse=False), carry, stacks)


def take_rows(table: "ArrayLike", indices: "ArrayLike") -> Array:
    """`table[indices]`. Under `make_step`, the gradient of `table` is a `Rows`.

    Only the rows that were looked up then move. The loss may look a table up any number of times,
    but must not use it in another way, as an output layer that is tied to it does.

    Examples:
        >>> print(optx.take_rows(jnp.array([[1.0], [2.0], [3.0]]), jnp.array([-1, 0])).ravel())
        [3. 1.]
    """
    table = jnp.asarray(table)
    if not table.ndim:
        raise ValueError("take_rows: table is a scalar, so it has no rows.")
    indices = checked_indices(indices, len(table), "take_rows: indices")
    with scope(Mark.TAKE_ROWS):
        return looked_up(table, indices)
