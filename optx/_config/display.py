"""Lays a transformation out as nested text or HTML, for a terminal or a notebook.

Both forms come from `Config._arguments`, so a new link needs no display code. `summary` uses the
same helpers and styles for its table.
"""

import html
import re
from typing import TypeGuard

from optx._config.base import Config

_WIDTH = 88
_LONGEST_VALUE = 120

# Colours come from the surrounding text or are translucent, so that both themes read well.
MONOSPACE = "font-family:var(--jp-code-font-family,monospace);font-size:13px;line-height:1.5"
RULE = "rgba(128,128,128,.4)"


def escaped(text: object) -> str:
    """Escapes text for HTML. Each `$` or backslash gets a span, so a notebook sees no formula."""
    return re.sub(r"[$\\]", r"<span>\g<0></span>", html.escape(str(text)))


def shorten(value: object) -> str:
    """One argument's value on one line: a function's name, or a `repr` that may be cut short."""
    text = getattr(value, "__name__", None) if callable(value) else None
    text = text or " ".join(repr(value).split())
    is_long = len(text) > _LONGEST_VALUE and not (callable(value) and isinstance(value, Config))
    return text[: _LONGEST_VALUE - 3] + "..." if is_long else text


def holds_links(value: object) -> TypeGuard[Config | dict[str, Config]]:
    """Whether an argument is a transformation, or a dict that has one."""
    if isinstance(value, dict):
        return any(map(holds_links, value.values()))
    return isinstance(value, Config) and hasattr(value, "step")


def as_text(value: object, indent: int = 0) -> str:
    """The call that makes `value`, broken over lines where it is long."""
    if holds_links(value) and isinstance(value, dict):
        opening, closing, items = "{", "}", [(f"{k!r}: ", v) for k, v in value.items()]
    elif isinstance(value, Config) and value._shows_arguments:
        opening, closing = f"{type(value).__name__}(", ")"
        items = [(f"{k}=" if k else "", v) for k, v in value._arguments()]
    else:
        return shorten(value)
    parts = [prefix + as_text(item, indent + 4) for prefix, item in items]
    line = opening + ", ".join(parts) + closing
    if "\n" not in line and indent + len(line) <= _WIDTH:
        return line
    margin = "\n" + " " * indent
    return opening + "".join(f"{margin}    {part}," for part in parts) + margin + closing


def as_html(link: Config) -> str:
    return f'<div style="{MONOSPACE}">{_box(link, None)}</div>'


def _box(value: Config | dict[str, Config], name: str | None) -> str:
    """The HTML for one link, with the links that it wraps nested inside."""
    if isinstance(value, dict):
        return "".join(_box(link, label) for label, link in value.items())
    title = type(value).__name__ if value._shows_arguments else repr(value)
    arguments = list(value._arguments()) if value._shows_arguments else []
    settings = "".join(
        f' <span style="margin-left:.6em"><span style="opacity:.7">{escaped(key)}=</span>'
        f"{escaped(shorten(item))}</span>"
        for key, item in arguments
        if not holds_links(item)
    )
    inside = "".join(_box(item, key) for key, item in arguments if holds_links(item))
    label = "" if name is None else f"<i>{escaped(name)}</i>: "
    return (
        f'<div style="margin:3px 0;padding:2px 4px 2px 12px;border-left:3px solid {RULE};'
        f'background:rgba(128,128,128,.06)">{label}<b>{escaped(title)}</b>{settings}{inside}</div>'
    )
