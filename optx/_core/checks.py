"""What `step` refuses because it has the last word on the parameters, and `update` does not."""

import difflib
from collections.abc import Collection, Iterable
from typing import Any

import jax
import numpy as np

from optx._config.arguments import Tree
from optx._core.flow import Flow
from optx._core.order import TO_RESUME, Trait
from optx._trees.paths import show

# These are harmless where no link reads them, so that one training loop serves every optimizer.
KEYWORDS = ("conjugate", "flush", "grad", "sync", "value", "value_fn", "weight")
_RATES = ("learning_rate", "lr")


def check_keywords(given: Iterable[str], read: Collection[str]) -> None:
    for name in (x for x in given if x not in KEYWORDS and x not in read):
        near = difflib.get_close_matches(name, KEYWORDS, 1, 0.85)
        if name in _RATES:
            hint = "To change the rate, call optx.set_learning_rate(state, rate)."
        elif near or "*" not in read:
            hint = f"Did you mean {near[0]}=?" if near else f"It knows {', '.join(KEYWORDS)}."
        else:
            continue
        raise TypeError(f"step got {name}=, which no link is known to read. {hint}")


def conjugated(grads: Tree, conjugate: object) -> Tree:
    if conjugate is False or not any(map(np.iscomplexobj, jax.tree.leaves(grads))):
        return grads
    if conjugate is not True:
        raise TypeError(
            "A gradient is complex, so step needs conjugate=True for what jax.grad returns, which "
            "does not point uphill, or conjugate=False if you have conjugated it already."
        )
    return jax.tree.map(lambda x: x.conjugate() if np.iscomplexobj(x) else x, grads)


def check_descent(links: Any, flow: Flow) -> None:
    """Refuses links that would leave some leaf climbing the loss."""
    after_rate = [x for x in links.all if x._traits & (Trait.HAS_RATE | Trait.DECAYS)][1:]
    if not after_rate and not links.having(Trait.NEEDS_RATE | Trait.POINTS_UP | Trait.PASSES_OVER):
        return
    waiting: dict[int, str] = {}  # why each of these leaves climbs, unless a later link mends it
    last: dict[int, Any] = {}  # the last link that may have turned each leaf's update round
    directions: set[int] = set()
    for link, leaves in links.visit(flow.layout, flow.updates):
        seen, traits = [i for i, x in enumerate(leaves) if x is not None], link._traits
        stepped = [i for i in seen if i in last and last[i]._traits & Trait.HAS_RATE]
        if traits & Trait.NEEDS_RATE:
            waiting |= dict.fromkeys(seen, _NO_RATE.format(link._name))
        elif traits & Trait.PASSES_OVER:
            inside = link._split(flow.layout, leaves)[None]
            waiting |= {i: _RAW for i in seen if inside[i] is None and i not in last}
        elif traits & Trait.POINTS_UP:
            directions.update(seen)
        elif traits & Trait.SCALES:
            waiting |= {i: _SIGN for i in seen if i in directions and i not in last}
        elif traits & Trait.DECAYS:
            waiting |= {i: _GROWS.format(last[i]._name) for i in stepped}
        elif traits & (Trait.DESCENDS | Trait.ZEROES):
            twice = [i for i in stepped if traits & Trait.HAS_RATE and i not in waiting]
            waiting = {i: why for i, why in waiting.items() if leaves[i] is None}
            waiting |= {i: _TWICE.format(last[i]._name, link._name) for i in twice}
            last |= dict.fromkeys(seen, link)
    for i, x in enumerate(links.unfrozen(flow.layout, flow.updates)):
        if x is not None and i in waiting:
            raise ValueError(f"{show(flow.layout.paths[i])} would climb the loss: {waiting[i]}")


_NO_RATE = (
    "{0} has learning_rate=None, and no later link supplies one. Write {0}(rate)." + TO_RESUME
)
_RAW = (
    "masked passes it over, so its raw gradient would be added to it. To keep it as it is, write "
    "chain(freeze(mask of such leaves), ...). To train it in another way, use partition."
    + TO_RESUME
)
_SIGN = "scale_by_adam points uphill, so the scale after it must be negative."
_GROWS = "after {}, add_decayed_weights would grow it. Put that before the rate, or use adamw."
_TWICE = (
    "{} and {} each have a learning rate, and so negate it twice. Give the first "
    "learning_rate=None, or write scale(factor) for the second." + TO_RESUME
)
