"""A table of what each link does to which leaves, and what its state costs."""

import dataclasses
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax

from optx._config import display
from optx._config.arguments import Tree
from optx._core.chain import as_link, chain
from optx._core.link import Link, Sequential
from optx._core.records import nested_states
from optx._core.rounding import rounded_at_random
from optx._inspect.abstract import abstract_state
from optx._stored import stored
from optx._trees.layout import Layout
from optx._trees.leaves import Leaves, is_array, is_trainable, mask_leaves
from optx._wrappers.fused import NativeLoops

_NAMES_SHOWN = 3
_LONGEST_NAME = 48


@stored
class _Row(NamedTuple):
    depth: int
    name: str
    settings: str
    roles: list[str]
    state_bytes: int | None  # None for a group's heading


@stored
@dataclasses.dataclass(frozen=True, repr=False)
class Summary:
    """What `summary` returns. It prints as text, and shows as HTML in a notebook."""

    _rows: list[_Row]
    _heading: str

    def __repr__(self) -> str:
        lines = [self._heading]
        for row in self._rows:
            margin = "  " * row.depth
            cost = "" if row.state_bytes is None else f"  [{_bytes(row.state_bytes)}]"
            lines.append(f"{margin}{row.name}{cost}  {row.settings}".rstrip())
            lines += [f"{margin}  - {role}" for role in row.roles]
        return "\n".join(lines)

    def _repr_html_(self) -> str:
        def cell(text: str, style: str = "text-align:left", tag: str = "td") -> str:
            shared = f"padding:4px 10px;vertical-align:top;border-bottom:1px solid {display.RULE}"
            return f'<{tag} style="{shared};{style}">{text}</{tag}>'

        right = "text-align:right;white-space:nowrap"
        wrapped = "text-align:left;overflow-wrap:anywhere"
        head = "".join(cell(title, tag="th") for title in ("link", "arguments", "leaves"))
        rows = [head + cell("state", right, "th")]
        for row in self._rows:
            indent = f"text-align:left;white-space:nowrap;padding-left:{10 + 16 * row.depth}px"
            rows.append(
                cell(f"<b>{display.escaped(row.name)}</b>", indent)
                + cell(display.escaped(row.settings), wrapped)
                + cell("<br>".join(map(display.escaped, row.roles)), f"{wrapped};min-width:32ch")
                + cell("" if row.state_bytes is None else _bytes(row.state_bytes), right)
            )
        body = "".join(f'<tr style="background:none">{row}</tr>' for row in rows)
        return (
            f'<div style="{display.MONOSPACE}"><div>{display.escaped(self._heading)}</div>'
            '<table style="border-collapse:collapse;table-layout:auto;margin:4px 0;color:inherit">'
            f"{body}</table></div>"
        )


def summary(tx: Any, params: Tree) -> Summary:
    """Each link's arguments, the leaves that it acts on, and its bytes of state.

    Nothing is allocated, and `params` may be `jax.ShapeDtypeStruct`s. The result prints as text,
    and shows as a table in a notebook.

    Examples:
        >>> tx = optx.adamw(1e-3, mask=optx.by_path({"b": False}, default=True))
        >>> optx.summary(tx, {"w": jnp.zeros((100, 50)), "b": jnp.zeros(50)})
        5,050 parameters in 2 leaves (20.2 kB); state 40.4 kB, 8.00 bytes a parameter
        adamw  [40.4 kB]  learning_rate=0.001, mask=by_path(rules={'b': False}, default=True)
          - trains all 2 leaves (5,050)
          - decays 1 leaf (5,000): w
    """
    whole, layout = chain(as_link("summary: tx", tx)), Layout(params)
    state = abstract_state(whole, params)
    shapes = [
        (x if is_array(x) else jax.eval_shape(lambda x=x: x)) if is_trainable(x) else None
        for x in layout.leaves
    ]
    count, leaves = _count(shapes)
    heading = (
        f"{count:,} parameters in {leaves} ({_bytes(_size(shapes))}); "
        f"state {_bytes(_size(state))}, {_size(state) / max(count, 1):.2f} bytes a parameter"
    )
    rows = list(_rows(whole._sequential, state, layout, shapes, 0))
    is_random = rounded_at_random(whole._sequential, layout, shapes)
    if any(is_random):
        role = _describe("rounds at random", layout, mask_leaves(shapes, is_random))
        rows.append(_Row(0, "16-bit parameters", "", [role], None))
    if any(isinstance(x, NativeLoops) for x in whole._sequential.extensions):
        from optx._compile.native import report

        roles = report.roles(whole, layout, shapes, state)
        described = (_describe(role, layout, chosen) for role, chosen in roles.items())
        rows.append(_Row(0, "fused", "", [*filter(None, described)], None))
    return Summary(rows, heading)


def _rows(
    links: Sequential, state: Tree, layout: Layout, params: Leaves, depth: int
) -> Iterator[_Row]:
    for key, link in links.by_name.items():
        record = state[key]
        inside = nested_states(record) if link._parts() else {}
        roles = [
            _describe(role, layout, chosen) for role, chosen in link._roles(layout, params).items()
        ]
        name = key if key.startswith(link._name) else f"{key}: {link._name}"
        yield _Row(
            depth,
            name,
            _settings(link),
            [*filter(None, roles)],
            _size(record) - _size(list(inside.values())),
        )
        for label, leaves in link._split(layout, params).items():
            if label is not None:
                yield _Row(depth + 1, f"group {label}", "", [], None)
            part = link._parts()[label]
            yield from _rows(
                part, inside[label], layout, leaves, depth + (1 if label is None else 2)
            )
        params = link._unfrozen(layout, params)


def _settings(link: Link) -> str:
    if not link._shows_arguments:
        return repr(link)
    shown = ((k, v) for k, v in link._arguments() if not display.holds_links(v))
    return ", ".join(f"{name}={display.shorten(value)}" for name, value in shown)


def _describe(role: str, layout: Layout, chosen: Leaves) -> str:
    paths = [
        path
        for path in mask_leaves(layout.paths, (x is not None for x in chosen))
        if path is not None
    ]
    if not paths:
        return ""
    count, leaves = _count(chosen)
    if len(paths) > 1 and len(paths) == sum(map(is_trainable, layout.leaves)):
        return f"{role} all {leaves} ({count:,})"
    names = ["/".join(path) or "the root" for path in paths[:_NAMES_SHOWN]]
    names = [n if len(n) <= _LONGEST_NAME else "..." + n[3 - _LONGEST_NAME :] for n in names]
    more = f" and {len(paths) - _NAMES_SHOWN:,} more" if len(paths) > _NAMES_SHOWN else ""
    return f"{role} {leaves} ({count:,}): {', '.join(names)}{more}"


def _count(leaves: Leaves) -> tuple[int, str]:
    sizes = [math.prod(leaf.shape) for leaf in leaves if leaf is not None]
    return sum(sizes), "1 leaf" if len(sizes) == 1 else f"{len(sizes):,} leaves"


def _size(tree: Tree) -> int:
    return sum(math.prod(x.shape) * x.dtype.itemsize for x in jax.tree.leaves(tree))


def _bytes(count: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if count < 999.5:
            return f"{count:.3g} {unit}"
        count /= 1000
    return f"{count:.3g} TB"
