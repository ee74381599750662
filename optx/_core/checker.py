"""Which links fit together: the route of each leaf, and the tables that refuse a bad one.

While links are bound, the plan lists the `Effect` of each on its leaves. The checker follows the
sign of every leaf's update along that route, and refuses a step that would climb the loss.

A constructor has no leaves to follow, so it checks the order of its links as if all met the same
one. That also goes by each link's `Trait`s, which say what else can clash with its neighbours.
A traced step reads neither.
"""

import enum
from collections.abc import Callable, Collection, Iterable
from typing import NamedTuple, TypeAlias

# Ends an error whose remedy changes the state's structure.
TO_RESUME = " To resume a run, pass its state through optx.carry_over(state, tx.init(params))."


class Effect(enum.Enum):
    """What a link does to the update of one leaf."""

    NONE = enum.auto()  # It lets the update pass.
    OMITS = enum.auto()  # It gives other leaves to an optimizer, and passes this gradient on raw.
    FREEZES = enum.auto()  # It takes the leaf out of the step.
    LANDS = enum.auto()  # It needs the final parameter, so no later link may change the update.

    READS = enum.auto()  # It needs the update itself, so no earlier link may land it.
    RESIZES = enum.auto()  # It changes the update, but not which way it points.
    MAY_NEGATE = enum.auto()  # It rescales the update by a user's own code.
    ZEROES = enum.auto()  # It replaces the update with zero.
    DECAYS = enum.auto()  # It adds a positive multiple of the parameter.
    POINTS = enum.auto()  # It gives a direction uphill, which a later link is meant to negate.
    LACKS_RATE = enum.auto()  # It is an optimizer with `learning_rate=None`.
    RATE = enum.auto()  # It multiplies by minus a learning rate.
    NEGATES = enum.auto()  # It multiplies by a negative number of the user's.
    CHOOSES = enum.auto()  # It gives the update a sign that is the user's choice.


# These need the update as an array, so they cannot follow its landing.
CHANGES = frozenset(Effect) - {Effect.NONE, Effect.OMITS, Effect.FREEZES, Effect.LANDS}
# These turn a gradient into a step.
DESCENDS = frozenset({Effect.RATE, Effect.NEGATES, Effect.CHOOSES})


class Stop(NamedTuple):
    """One link on the route of some leaves."""

    link: str
    effect: Effect
    leaves: Collection[int]


def leaves_meeting(route: Iterable[Stop], effects: Collection[Effect]) -> set[int]:
    """The leaves on which some link has one of these effects."""
    return {i for stop in route if stop.effect in effects for i in stop.leaves}


def frozen_at_once(route: Iterable[Stop]) -> set[int]:
    """The leaves that the first link to meet them freezes, not counting the wrappers around it."""
    first: dict[int, Effect] = {}
    for stop in route:
        if stop.effect is not Effect.READS:
            first = dict.fromkeys(stop.leaves, stop.effect) | first
    return {i for i, effect in first.items() if effect is Effect.FREEZES}


class _Sign(enum.Enum):
    """What adding a leaf's update to its parameter would do, as far as the links so far show."""

    GRADIENT = enum.auto()  # Nothing has made a step of it yet, as after a lone clip.
    DIRECTION = enum.auto()  # It points uphill, and waits for a negative factor.
    UPHILL = enum.auto()
    DOWNHILL = enum.auto()
    NEGATED = enum.auto()  # It is downhill by the user's own factor, which they may flip again.
    CHOSEN = enum.auto()  # It has the sign that the user chose, which we cannot check.


_NO_RATE = (
    "{link} has learning_rate=None, and no later link supplies one. Write {link}(rate)." + TO_RESUME
)
_RAW = (
    "masked passes it over, so its raw gradient would be added to it. To keep it as it is, write "
    "chain(freeze(mask of such leaves), ...). To train it in another way, use partition."
    + TO_RESUME
)
_DIRECTION = (
    "{link} points uphill, so a negative scale or a learning rate must follow it: "
    "chain({link}(), scale(-rate)). To climb on purpose, write adam(rate, maximize=True)."
    + TO_RESUME
)
_GROWS = "after {last}, {link} would grow it. Put that before the rate, or use adamw."
_TWICE = (
    "{last} and {link} each have a learning rate, and so negate it twice. Give the first "
    "learning_rate=None, or write scale(factor) for the second." + TO_RESUME
)

# The sign after each effect, with the reason if that sign climbs. Other pairs keep the sign.
_TURNS: dict[tuple[_Sign, Effect], tuple[_Sign, str | None]] = {
    **{(sign, Effect.RATE): (_Sign.DOWNHILL, None) for sign in _Sign},
    **{(sign, Effect.CHOOSES): (_Sign.CHOSEN, None) for sign in _Sign},
    **{(sign, Effect.NEGATES): (_Sign.CHOSEN, None) for sign in _Sign},
    **{(sign, Effect.ZEROES): (_Sign.CHOSEN, None) for sign in _Sign},
    (_Sign.GRADIENT, Effect.POINTS): (_Sign.DIRECTION, _DIRECTION),
    (_Sign.DIRECTION, Effect.MAY_NEGATE): (_Sign.CHOSEN, None),
    (_Sign.DIRECTION, Effect.NEGATES): (_Sign.NEGATED, None),
    (_Sign.NEGATED, Effect.MAY_NEGATE): (_Sign.CHOSEN, None),
    (_Sign.NEGATED, Effect.DECAYS): (_Sign.UPHILL, _GROWS),
    (_Sign.GRADIENT, Effect.LACKS_RATE): (_Sign.UPHILL, _NO_RATE),
    (_Sign.CHOSEN, Effect.LACKS_RATE): (_Sign.UPHILL, _NO_RATE),
    (_Sign.GRADIENT, Effect.OMITS): (_Sign.UPHILL, _RAW),
    (_Sign.DOWNHILL, Effect.RATE): (_Sign.UPHILL, _TWICE),
    (_Sign.DOWNHILL, Effect.DECAYS): (_Sign.UPHILL, _GROWS),
}


def check_descent(
    route: Iterable[Stop], leaves: Iterable[int], show: Callable[[int], str], is_whole_chain: bool
) -> None:
    """Refuses links that would leave one of `leaves` climbing the loss.

    In a part of someone else's chain, a later link may yet mend the sign. None can mend a decay
    that pulls against the step.
    """
    signs = dict.fromkeys(leaves, _Sign.GRADIENT)
    last: dict[int, str] = {}  # the link that gave each leaf its sign
    faults: dict[int, tuple[str | None, str, str | None]] = {}
    for link, effect, met in route:
        for i in met if effect is not Effect.NONE else ():
            if i in signs and (signs[i], effect) in _TURNS:
                signs[i], reason = _TURNS[signs[i], effect]
                faults[i], last[i] = (reason, link, last.get(i)), link
    for i, (reason, link, before) in sorted(faults.items()):
        if reason is not None and (is_whole_chain or reason is _GROWS):
            reason = reason.format(link=link, last=before)
            raise ValueError(f"{show(i)} would climb the loss: {reason}")


def check_landings(route: Iterable[Stop], show: Callable[[int], str]) -> None:
    """Refuses a link that needs the update of a leaf which an earlier link has landed."""
    landers: dict[int, str] = {}
    for link, effect, met in route:
        if effect in CHANGES and (late := landers.keys() & met):
            i = min(late)
            raise ValueError(
                f"{link} needs the update of {show(i)}, but {landers[i]} has already settled where "
                f"that parameter ends. Put {landers[i]} inside it or after it." + TO_RESUME
            )
        if effect is Effect.LANDS:
            landers = dict.fromkeys(met, link) | landers


# The order of links, as a constructor checks it


class Trait(enum.Enum):
    MOVES = enum.auto()  # It may move a parameter whose update was zero.
    SKIPS = enum.auto()  # On some calls it must leave the parameters exactly as they are.
    TRACKS = enum.auto()  # Its state assumes that its own updates are applied as they are.
    PROJECTS = enum.auto()  # It puts the parameters within a set.
    MAXIMIZES = enum.auto()  # It negates all that it is given.
    CUTS_RATE = enum.auto()  # It shrinks the updates in order to slow training.
    NORMALIZES = enum.auto()  # Its step may not shrink when its input does.
    UNSCALES = enum.auto()  # It has to see the gradients before anything else does.
    GUARDS = enum.auto()  # It skips the steps that are not finite.
    WINDOWS = enum.auto()  # It sums the gradients of several calls.
    SPLITS = enum.auto()  # The links inside it see only some of its leaves.
    MEASURES = enum.auto()  # It reports the size of the gradients.
    ROUNDS = enum.auto()  # It decides how 16-bit parameters are rounded.
    OFFLOADS = enum.auto()  # It keeps state in host memory.


Tag: TypeAlias = Effect | Trait


class Tagged(NamedTuple):
    """A link's name, with its effect and its traits."""

    name: str
    tags: frozenset[Tag]


# A link with any of these alters what it passes on.
ALTERS: frozenset[Tag] = CHANGES | {Trait.MOVES, Trait.SKIPS, Trait.ROUNDS}


class _Clash(NamedTuple):
    """A link with one of the `first` tags, and a later or inner one with one of the `second`."""

    first: Collection[Tag]
    second: Collection[Tag]
    message: str  # with {a} and {b} for their names
    unless_second: Collection[Tag] = ()
    unless_first: Collection[Tag] = ()
    unless_any_earlier: Collection[Tag] = ()


_AFTER = [
    _Clash(
        {Trait.PROJECTS},
        ALTERS,
        "{b} after project would take the parameters away from their projection. The order to use "
        "is chain(clipping, rule, scaling, project(...), lookahead(), ema()).",
        unless_second={Effect.LANDS},
    ),
    _Clash(
        {Effect.LANDS},
        ALTERS,
        "{b} changes the updates after {a}, so {a} would keep weights that the model never has. "
        "The order to use is master_weights(chain(clipping, rule, scaling, lookahead(), ema())), "
        "leaving out what you do not need.",
        unless_first={Trait.PROJECTS},
    ),
    _Clash(
        {Trait.TRACKS},
        ALTERS - {Trait.MOVES, Trait.ROUNDS} | {Trait.PROJECTS},
        "{b} may change the updates after {a}, whose own copy of the weights would then drift from "
        "the parameters. Change the gradients before it, or its learning rate, which "
        "set_learning_rate can do during a run. A link that only looks can go before it too.",
    ),
    _Clash(
        {Trait.SKIPS},
        {Trait.MOVES},
        "{b} after {a} would move the parameters on the calls that {a} holds back. Put it inside: "
        "{a}(chain(..., {b}(...))).",
    ),
    _Clash(
        ALTERS,
        {Trait.UNSCALES},
        "A link before {b} would see gradients that are still scaled. Put every link inside: "
        "{b}(chain(...)).",
    ),
    _Clash(
        {Effect.DECAYS},
        {Trait.MAXIMIZES},
        "{b}(maximize=True) would negate the decay of {a} too, and so grow the weights. Negate "
        "the gradients first: chain(scale(-1.0), {a}(...), {b}(...))." + TO_RESUME,
    ),
    _Clash(
        {Trait.CUTS_RATE},
        {Trait.NORMALIZES},
        "{b} after {a} could normalise its cuts away. Put it after the rule: "
        "chain({b}(...), {a}(...)).",
        unless_any_earlier=DESCENDS,
    ),
]

_INSIDE = [
    _Clash(
        {Trait.GUARDS},
        {Trait.UNSCALES},
        "{a} around loss_scale would hide the overflows that make the scale back off. Use one "
        "loss_scale(...) alone, which skips non-finite steps itself, or put the other guard "
        "inside: loss_scale(skip_spikes(...)).",
    ),
    _Clash(
        {Trait.SPLITS},
        {Trait.UNSCALES},
        "{a}: {b} inside would leave the other leaves' gradients scaled. Put it outside: "
        "{b}({a}(...)).",
    ),
    _Clash(
        {Trait.MEASURES},
        {Trait.UNSCALES},
        "{a} around {b} would see gradients that are still scaled. Put it inside: {b}({a}(...)).",
    ),
    _Clash(
        {Trait.ROUNDS},
        {Trait.ROUNDS},
        "{a} around {b} would leave it nothing to round. Use one of them, around the whole chain: "
        "{a}(chain(...)).",
    ),
    _Clash(
        {Trait.OFFLOADS},
        {Trait.OFFLOADS},
        "offload around offload would move the state twice. Keep one of them.",
    ),
]


def check_after(earlier: Collection[Tagged], later: Collection[Tagged]) -> None:
    """Refuses a link that would silently undo what an earlier one promises."""
    _check(_AFTER, earlier, later)


def check_inside(outer: Tagged, inside: Collection[Tagged]) -> None:
    """Refuses a link that cannot do its job inside this wrapper."""
    _check(_INSIDE, [outer], inside)


def _check(table: list[_Clash], firsts: Collection[Tagged], seconds: Collection[Tagged]) -> None:
    for clash in table:
        a = _first_with(firsts, clash.first, clash.unless_first)
        b = a and _first_with(seconds, clash.second, clash.unless_second)
        if a and b and not _first_with(firsts, clash.unless_any_earlier, ()):
            raise ValueError(clash.message.format(a=a, b=b))


def _first_with(
    links: Collection[Tagged], wanted: Collection[Tag], excused: Collection[Tag]
) -> str | None:
    found = (name for name, tags in links if tags.isdisjoint(excused) and tags & {*wanted})
    return next(found, None)
