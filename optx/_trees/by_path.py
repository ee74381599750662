"""`by_path`, which builds a mask, labels or any other tree of values from globs on the paths.

To the rest of optx it is just a function from the parameters to a tree. Unlike a lambda, it can be
compared, printed and pickled, and it reports a glob that has no effect.
"""

import fnmatch
import functools
from collections.abc import Mapping
from typing import Annotated, Any

from optx._config.arguments import Tree
from optx._config.base import Config, by_value, unshared
from optx._trees.layout import Layout
from optx._trees.leaves import nearest


def _check_rules(label: str, value: object) -> dict[str, object]:
    if not isinstance(value, Mapping) or not all(isinstance(key, str) for key in value):
        raise TypeError(f'{label} must be a dict such as {{"*/bias": False}}, got {value!r}.')
    return {pattern: unshared(x) for pattern, x in value.items()}


class by_path(Config):
    """A function from parameters to a tree of values chosen by path: a mask, labels or routes.

    A path is the keys, indices and attribute names down to a leaf, joined by `/`. It is the same
    for dicts, lists, Flax NNX state and Equinox modules.

    Args:
        rules: A dict from glob to value. A glob must match the whole path, and its `*` crosses
            `/`. The first match wins. A glob that matches no leaf is an error, and so is one
            whose leaves all go to earlier globs.
        default: The value where nothing matches.

    Examples:
        >>> optx.by_path({"*/bias": False}, default=True)({"dense": {"kernel": 1.0, "bias": 0.0}})
        {'dense': {'bias': False, 'kernel': True}}
    """

    rules: Annotated[Mapping[str, Any], _check_rules]
    default: Any

    _is_by_leaf = True

    def __post_init__(self) -> None:
        is_sorted = type(self.rules).__name__ == "FrozenConfigDict"
        super().__post_init__()
        if is_sorted and len(set(map(by_value, self.rules.values()))) > 1:
            raise ValueError(
                "by_path: the first match wins, but a FrozenConfigDict has forgotten the order of "
                "its globs. Use a ConfigDict, or keep a list of pairs in it and pass dict(pairs)."
            )

    @functools.cached_property
    def _key(self) -> object:
        return by_value((list(self.rules.items()), self.default))  # the order of the rules counts

    def __call__(self, params: Tree) -> Tree:
        layout = Layout(params)
        paths = ["/".join(path) for path in layout.paths]
        holes = ["/".join(path) for path in layout.holes]
        absent = tuple(f"{path}/" for path in holes)
        winners: dict[str, str] = {}
        for pattern in self.rules:
            matches = [path for path in (*paths, *holes) if fnmatch.fnmatchcase(path, pattern)]
            if not matches and not pattern.startswith(absent):
                is_branch = any(path.startswith(f"{pattern}/") for path in paths)
                branch = pattern if is_branch else "encoder"
                raise ValueError(
                    f"by_path: {pattern!r} matches no leaf. The nearest paths are "
                    f"{nearest(pattern, layout.paths)}. A glob must match a whole path: "
                    f"write '{branch}/*' for everything under '{branch}'."
                )
            if all(path in winners for path in matches):
                self._check_not_overruled(pattern, [winners[path] for path in matches])
            winners = dict.fromkeys(matches, pattern) | winners
        values = [self.rules[winners[path]] if path in winners else self.default for path in paths]
        return layout.build({i: values[i] for i in layout.select(lambda leaf: leaf is not None)})

    def _check_not_overruled(self, pattern: str, winners: list[str]) -> None:
        """Refuses a glob whose leaves all went to earlier globs, if one disagrees with it."""
        for winner in dict.fromkeys(winners):
            is_fallback = fnmatch.fnmatchcase(winner, pattern)  # such as a final "*"
            if not is_fallback and by_value(self.rules[winner]) != by_value(self.rules[pattern]):
                raise ValueError(
                    f"by_path: {pattern!r} never wins, since the first match does, and each of its "
                    f"leaves matches an earlier glob. Put it before {winner!r}, or remove it."
                )
