"""`summary`: a table of what each link does to which leaves, and what its state costs.

It plans a step from the shapes alone, as a real step would, and asks each link's node for its
*roles*: phrases such as "decays", each with the leaves that it applies to.
"""

import dataclasses
import math
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any, NamedTuple

import jax

from optx._config import display
from optx._config.arguments import Tree, Whole
from optx._core.chain import as_link, chain
from optx._core.edge import read_inputs
from optx._core.flow import STEP
from optx._core.link import Link
from optx._core.plan import Bound
from optx._core.records import State, nested_states
from optx._core.step import Planned, execute
from optx._inspect.abstract import trace_init
from optx._stored import stored
from optx._trees.layout import Layout
from optx._trees.leaves import Arrays, is_array, is_trainable, pick
from optx._versions import CAN_REWRITE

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


def summary(tx: Any, params: Tree, *, max_names: int | None = 3) -> Summary:
    """Each link's arguments, the leaves that it acts on, and its bytes of state.

    Nothing is allocated, and `params` may be `jax.ShapeDtypeStruct`s. The result prints as text,
    and shows as a table in a notebook.

    Args:
        tx: The optimizer.
        params: Its parameters.
        max_names: How many leaves each line names. With `None` it names them all, in full. A line
            that applies to every leaf says "all" instead.

    Examples:
        >>> tx = optx.adamw(1e-3, mask=optx.by_path({"b": False}, default=True))
        >>> optx.summary(tx, {"w": jnp.zeros((100, 50)), "b": jnp.zeros(50)})
        5,050 parameters in 2 leaves (20.2 kB); state 40.4 kB, 8.00 bytes a parameter
        adamw  [40.4 kB]  learning_rate=0.001, mask=by_path(rules={'b': False}, default=True)
          - trains all 2 leaves (5,050)
          - decays 1 leaf (5,000): w
    """
    if max_names is not None:
        max_names = int(Whole(1, static=True)("summary: max_names", max_names))
    whole, layout = chain(as_link("summary: tx", tx)), Layout(params)
    _, state = trace_init(whole, params)
    shapes = {
        i: x if is_array(x) else jax.eval_shape(lambda x=x: x)
        for i, x in layout.select(is_trainable).items()
    }
    count, leaves = _count(shapes)
    heading = (
        f"{count:,} parameters in {leaves} ({_bytes(_size(shapes))}); "
        f"state {_bytes(_size(state))}, {_size(state) / max(count, 1):.2f} bytes a parameter"
    )

    def describe(roles: Mapping[str, Collection[int]]) -> list[str]:
        return [
            _describe(role, layout, pick(shapes, own), max_names)
            for role, own in roles.items()
            if own
        ]

    planned = whole._plan(layout, shapes)
    rows = list(_rows(planned, state, describe))
    if rounded := describe({"rounds at random": planned.plan.rounded}):
        rows.append(_Row(0, "16-bit parameters", "", rounded, None))
    if whole._chain.is_fused:
        rows.append(
            _Row(0, "fused", "", describe(_native_roles(whole, layout, shapes, state)), None)
        )
    return Summary(rows, heading)


def _rows(planned: Planned, state: State, describe: Callable[..., list[str]]) -> Iterator[_Row]:
    """A row for each link, and a heading for each group of a `partition`."""
    depths: dict[Bound | None, int] = {None: -1}
    states: dict[Bound | None, Mapping[str | None, State]] = {None: {None: state}}
    headed = set()
    for place in planned.plan.links:
        link, siblings = place.link, states[place.around][place.group]
        depths[place] = depth = depths[place.around] + (1 if place.group is None else 2)
        if place.group is not None and (place.around, place.group) not in headed:
            headed.add((place.around, place.group))
            yield _Row(depth - 1, f"group {place.group}", "", [], None)
        record = siblings[place.name]
        states[place] = inside = nested_states(record) if link._parts() else {}
        name = place.name if place.name.startswith(link._name) else f"{place.name}: {link._name}"
        own_bytes = _size(record) - _size(list(inside.values()))
        yield _Row(depth, name, _settings(link), describe(planned.nodes[place].roles()), own_bytes)


def _native_roles(
    tx: chain, layout: Layout, shapes: Arrays, state: State
) -> Mapping[str, Collection[int]]:
    """Which leaves `fused` would step in native loops, and why it would not step the others."""
    if not CAN_REWRITE:
        return {"leaves to XLA, on this version of JAX,": shapes}
    from optx._compile.native import report

    extra = dict.fromkeys(tx._chain.keywords & {"value", "weight"}, 1.0)

    def step(grads: Arrays, params: Arrays, state: State) -> Tree:
        inputs = read_inputs(layout.build(grads), layout.build(params))
        return execute(tx._chain, STEP, inputs, state, extra, fuses=False)

    return report.roles(step, shapes, state)


def _settings(link: Link) -> str:
    if not link._shows_arguments:
        return repr(link)
    shown = ((k, v) for k, v in link._arguments() if not display.holds_links(v))
    return ", ".join(f"{name}={display.shorten(value)}" for name, value in shown)


def _describe(role: str, layout: Layout, chosen: Arrays, max_names: int | None) -> str:
    """One line for a role, such as "decays 1 leaf (5,000): w"."""
    paths = [layout.paths[i] for i in chosen]
    count, leaves = _count(chosen)
    if len(paths) > 1 and len(paths) == sum(map(is_trainable, layout.leaves)):
        return f"{role} all {leaves} ({count:,})"
    names = ["/".join(path) or "the root" for path in paths[:max_names]]
    if max_names is not None:
        names = [n if len(n) <= _LONGEST_NAME else "..." + n[3 - _LONGEST_NAME :] for n in names]
    more = f" and {len(paths) - len(names):,} more" if len(paths) > len(names) else ""
    return f"{role} {leaves} ({count:,}): {', '.join(names)}{more}"


def _count(leaves: Arrays) -> tuple[int, str]:
    sizes = [math.prod(leaf.shape) for leaf in leaves.values()]
    return sum(sizes), "1 leaf" if len(sizes) == 1 else f"{len(sizes):,} leaves"


def _size(tree: Tree) -> int:
    return sum(math.prod(x.shape) * x.dtype.itemsize for x in jax.tree.leaves(tree))


def _bytes(count: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if count < 999.5:
            return f"{count:.3g} {unit}"
        count /= 1000
    return f"{count:.3g} TB"
