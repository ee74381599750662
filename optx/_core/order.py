"""What a link declares about itself, and so which links may follow it or go inside it."""

import enum
from typing import NamedTuple, TypeAlias

# Ends an error whose remedy changes the state's structure.
TO_RESUME = " To resume a run, pass its state through optx.carry_over(state, tx.init(params))."


class Trait(enum.Flag):
    NONE = 0
    RESCALES = enum.auto()  # changes the updates, but a zero update stays zero
    MOVES = enum.auto()  # may move the parameters by itself
    CHANGES = RESCALES | MOVES  # either of those

    LAST = enum.auto()  # its state depends on the parameters ending up where it saw them go
    TRACKS = enum.auto()  # the same, except that links which are LAST may follow
    PROJECTS = enum.auto()
    SKIPS = enum.auto()  # some calls must leave the parameters exactly as they are
    GUARDS = enum.auto()  # it skips steps that are not finite
    WINDOWS = enum.auto()  # it sums the gradients of several calls
    WEIGHS = enum.auto()  # it reads `weight=`, so a call may be empty
    DESCENDS = enum.auto()  # it may turn gradients into a step downhill
    HAS_RATE = enum.auto()  # it surely does: it multiplies by minus a learning rate
    NEEDS_RATE = enum.auto()  # it hands on a direction uphill, in place of a step
    POINTS_UP = enum.auto()  # the same, but it may also be a part of something else
    SCALES = enum.auto()  # by a positive factor
    PASSES_OVER = enum.auto()  # it gives only some leaves to a link that descends
    ZEROES = enum.auto()
    DECAYS = enum.auto()  # it adds weight decay to a gradient
    MAXIMIZES = enum.auto()
    CUTS_RATE = enum.auto()
    NORMALIZES = enum.auto()  # its step may not shrink with its input
    UNSCALES = enum.auto()  # it has to see the gradients before anything else does
    SYNCS = enum.auto()  # replicas do its work together, so no guard may hold it back
    ROUNDS = enum.auto()
    OFFLOADS = enum.auto()
    SPLITS = enum.auto()  # the links inside see only some leaves
    FREEZES = enum.auto()
    MEASURES = enum.auto()
    MOVES_IDLE = enum.auto()  # it may move a parameter whose gradient is None
    ALL_ROWS = enum.auto()  # it reads or changes every row, even of a table that got a few `Rows`
    TRANSPARENT = enum.auto()  # it stands for its `inner`, and only adds extensions to the step
    SELECTS = enum.auto()  # under a guard it keeps its own trees and results, where it stores them
    FOREIGN = enum.auto()  # another library's, so it may do anything or nothing


class Named(NamedTuple):
    name: str
    traits: Trait


class _Clash(NamedTuple):
    first: Trait
    second: Trait
    message: str  # with {a} and {b} for their names
    unless: Trait = Trait.NONE  # of the second
    unless_after: Trait = Trait.NONE  # of any link before the second


_Table: TypeAlias = list[_Clash]

_AFTER: _Table = [
    _Clash(
        Trait.PROJECTS,
        Trait.CHANGES,
        "{b} after project would take the parameters away from their projection. The order to use "
        "is chain(clipping, rule, scaling, project(...), lookahead(), ema()).",
        unless=Trait.LAST | Trait.PROJECTS,
    ),
    _Clash(
        Trait.LAST,
        Trait.CHANGES,
        "{b} changes the updates after {a}, whose state would then part from the parameters. The "
        "order to use is master_weights(chain(clipping, rule, scaling, lookahead(), ema())), "
        "leaving out what you do not need.",
    ),
    _Clash(
        Trait.TRACKS,
        Trait.CHANGES,
        "Changing the updates after {a}, as {b} may, parts its own copy of the weights from the "
        "parameters. Change the gradients before it, or its learning rate, which "
        "set_learning_rate can do during a run. A link that only looks can go before it too.",
        unless=Trait.LAST,
    ),
    _Clash(
        Trait.SKIPS,
        Trait.MOVES,
        "{b} after {a} would move the parameters on the calls that {a} holds back. Put it inside: "
        "{a}(chain(..., {b}(...))).",
    ),
    _Clash(
        Trait.CHANGES,
        Trait.UNSCALES,
        "A link before {b} would see gradients that are still scaled. Put every link inside: "
        "{b}(chain(...)).",
    ),
    _Clash(
        Trait.DECAYS,
        Trait.MAXIMIZES,
        "{b}(maximize=True) would negate the decay of {a} too, and so grow the weights. Negate "
        "the gradients first: chain(scale(-1.0), {a}(...), {b}(...))." + TO_RESUME,
    ),
    _Clash(
        Trait.CUTS_RATE,
        Trait.NORMALIZES,
        "{b} after {a} could normalise its cuts away. Put it after the rule: "
        "chain({b}(...), {a}(...)).",
        unless_after=Trait.DESCENDS,
    ),
]

_INSIDE: _Table = [
    _Clash(
        Trait.GUARDS,
        Trait.UNSCALES,
        "{a} around loss_scale would hide the overflows that make the scale back off. Use one "
        "loss_scale(...) alone, which skips non-finite steps itself, or put the other guard "
        "inside: loss_scale(skip_spikes(...)).",
    ),
    _Clash(
        Trait.SPLITS,
        Trait.UNSCALES,
        "{a}: {b} inside would leave the other leaves' gradients scaled. Put it outside: "
        "{b}({a}(...)).",
    ),
    _Clash(
        Trait.MEASURES,
        Trait.UNSCALES,
        "{a} around {b} would see gradients that are still scaled. Put it inside: {b}({a}(...)).",
    ),
    _Clash(
        Trait.ROUNDS,
        Trait.ROUNDS,
        "{a} around {b} would leave it nothing to round. Use one of them, around the whole chain: "
        "{a}(chain(...)).",
    ),
    _Clash(
        Trait.OFFLOADS,
        Trait.OFFLOADS,
        "offload around offload would move the state twice. Keep one of them.",
    ),
]


def check_after(earlier: list[Named], later: list[Named]) -> None:
    """Refuses a link that would silently undo what an earlier one promises."""
    _check(_AFTER, earlier, later)


def check_inside(outer: Named, inside: list[Named]) -> None:
    _check(_INSIDE, [outer], inside)


def _check(table: _Table, firsts: list[Named], seconds: list[Named]) -> None:
    for first, second, message, unless, unless_after in table:
        a = next((x for x in firsts if x.traits & first), None)
        b = next((x for x in seconds if x.traits & second and not x.traits & unless), None)
        if a and b and not any(x.traits & unless_after for x in firsts):
            raise ValueError(message.format(a=a.name, b=b.name))
