"""Values for the leaves of a tree, chosen by their paths."""

import fnmatch
import functools
from collections.abc import Mapping
from typing import Annotated, Any

from optx._core.config.arguments import Tree
from optx._core.config.base import Config, by_value
from optx._core.tree.layout import Layout
from optx._core.tree.leaves import mask_leaves, present
from optx._core.tree.paths import nearest


def _check_rules(label: str, value: object) -> dict[str, object]:
    if not isinstance(value, Mapping) or not all(isinstance(key, str) for key in value):
        raise TypeError(f'{label} must be a dict such as {{"*/bias": False}}, got {value!r}.')
    return dict(value)


class by_path(Config):
    """A function from parameters to a tree of values chosen by path: a mask, labels or routes.

    A path is the keys, indices and attribute names down to a leaf, joined by `/`. It is the same
    for dicts, lists, Flax NNX state and Equinox modules.

    Args:
        rules: A dict from glob to value. A glob must match the whole path, and its `*` crosses
            `/`. The first match wins. A glob that matches no leaf is an error.
        default: The value where nothing matches.

    Examples:
        >>> optx.by_path({"*/bias": False}, default=True)({"dense": {"kernel": 1.0, "bias": 0.0}})
        {'dense': {'bias': False, 'kernel': True}}
    """

    rules: Annotated[Mapping[str, Any], _check_rules]
    default: Any

    @functools.cached_property
    def _key(self) -> object:
        return by_value((list(self.rules.items()), self.default))  # the order of the rules counts

    def __call__(self, params: Tree) -> Tree:
        layout = Layout(params)
        paths = ["/".join(path) for path in layout.paths]
        absent = tuple(f"{path}/" for path, x in zip(paths, layout.leaves) if x is None)
        chosen: dict[str, object] = {}
        for pattern, value in self.rules.items():
            matches = [path for path in paths if fnmatch.fnmatchcase(path, pattern)]
            if not matches and not pattern.startswith(absent):
                raise ValueError(
                    f"by_path: {pattern!r} matches no leaf. The nearest paths are "
                    f"{nearest(pattern, layout.paths)}. A glob must match a whole path: "
                    "write 'encoder/*' for everything under 'encoder'."
                )
            chosen = dict.fromkeys(matches, value) | chosen
        values = [chosen.get(path, self.default) for path in paths]
        return layout.build(mask_leaves(values, present(layout.leaves)))
