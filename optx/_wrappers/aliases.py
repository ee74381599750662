"""Optax's other names for `chain` and `partition`."""

from typing import Any

from optx._config.base import plain
from optx._core.chain import chain
from optx._wrappers.partition import partition

multi_transform = partition
"""Another name for `partition`."""


def named_chain(*args: tuple[str, Any]) -> chain:
    """A `chain` from `(name, link)` pairs: the same as `chain(name=link, ...)`.

    Examples:
        >>> tx = optx.named_chain(("clip", optx.clip(1.0)), ("rule", optx.adamw(1e-3)))
        >>> sorted(tx.init(jnp.zeros(2)))
        ['clip', 'rule']
    """
    links = {}
    for pair in args:
        match plain(pair):
            case (str(name), link) if name not in links:
                links[name] = link
            case (str(name), _):
                raise ValueError(f"named_chain: two links are named {name!r}. Rename one.")
            case _:
                raise TypeError(f"named_chain takes pairs such as ('clip', link), got {pair!r}.")
    return chain(**links)
