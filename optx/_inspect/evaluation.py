"""`eval_params`: the weights to evaluate, from whichever link of a state keeps the best ones.

A *keeper* is a link that has such weights. A wrapper's record offers them through its method
`eval_weights`, with a rank. A rule's record is the same class for all rules, so the rule that made
it has to be looked up first.
"""

import contextlib
import functools

import jax
import jax.numpy as jnp
from jax import Array

from optx._arrays.compiled import Arguments, NotCompiled
from optx._arrays.dtypes import standard_promotion, widen
from optx._arrays.sharding import cast_like, on_device
from optx._arrays.slots import Slots, Stored
from optx._config.arguments import Tree
from optx._core.edge import trainable
from optx._core.records import EvalWeights, Rank, Record, is_state
from optx._core.rule.hooks import Hyper, RuleHooks
from optx._core.rule.state import RuleState, rules_for
from optx._inspect.find import Found, exactly, find, with_records, with_scalars_fetched
from optx._trees.boxes import unboxed
from optx._trees.layout import Layout
from optx._trees.leaves import Arrays, Path, map_leaves, without


def _weights_of(record: Record) -> EvalWeights | None:
    if isinstance(record, RuleState):
        return _rule_weights(unboxed(record))
    return unboxed(record).eval_weights() if hasattr(record, "eval_weights") else None


def _keepers(entries: list[Found]) -> list[tuple[Found, EvalWeights]]:
    declared = ((entry, _weights_of(entry.record)) for entry in entries)
    return [(entry, weights) for entry, weights in declared if weights is not None]


def _best(keepers: list[tuple[Found, EvalWeights]]) -> list[tuple[Found, EvalWeights]]:
    """Drops each keeper that is outranked by another whose leaves overlap with its own."""

    def overlap(a: Path, b: Path) -> bool:
        return a[: len(b)] == b[: len(a)]

    return [
        (entry, weights)
        for entry, weights in keepers
        if not any(w.rank < weights.rank and overlap(e.groups, entry.groups) for e, w in keepers)
    ]


def _weights(entry: Found, weights: EvalWeights, layout: Layout, params: Arrays) -> Arrays:
    """The weights that one link gives, for each leaf that it keeps any for."""
    name, is_new = entry.name, with_scalars_fetched(entry.record).is_new()
    columns = {key: layout.read(tree, f"state of {name}") for key, tree in weights.trees.items()}
    found = {}
    for i, param in params.items():
        if not (row := {k: on_device(jnp.asarray(x[i])) for k, x in columns.items() if i in x}):
            continue
        first = next(iter(row.values()))
        if all(x.shape != param.shape for x in row.values()):
            raise ValueError(
                f"eval_params: {name} holds shape {first.shape} for {layout.show(i)}, which has "
                f"shape {param.shape}. Pass the parameters that this state trained."
            )
        kept = first if weights.formula is None else weights.formula(row, param)
        found[i] = _unless_new(is_new, cast_like(kept, param), param)
    return found


@jax.jit
def _unless_new(is_new: Array, kept: Array, param: Array) -> Array:
    """Until its first step a link holds the weights of `init`, and others may have been loaded.

    In a stacked state, as from `vmap` or `pmap`, each member says for itself whether it is new.
    """
    return jnp.where(jnp.expand_dims(is_new, range(is_new.ndim, param.ndim)), param, kept)


def eval_params(state: Tree, params: Tree, name: str | None = None) -> Tree:
    """The weights to evaluate or ship, with the structure and dtypes of `params`.

    They are the EMA, else lookahead's slow weights, else a rule's own, such as the schedule-free
    average, else `params`. Each group of a `partition` contributes its own. Before the first
    step, they are `params`.

    Args:
        state: An optimizer state, which may have been restored as plain dicts.
        params: The current parameters.
        name: The link or group to take the weights from.

    Examples:
        >>> tx, params = optx.chain(optx.sgd(1.0), optx.ema(0.5)), jnp.zeros(())
        >>> params, state = tx.step(-1.0, params, tx.init(params))
        >>> print(params, optx.eval_params(state, params))
        1.0 0.5
    """
    if is_state(params):
        raise TypeError("eval_params takes (state, params), but got a state as params.")
    with contextlib.suppress(NotCompiled):
        return Arguments(params, state).call(_of_builtin_rules, name)[0]
    return _eval_params(state, params, name)


def _of_builtin_rules(name: str | None, inputs: None, params: Tree, state: Tree) -> tuple[Tree]:
    """A user's `eval_weights` is never compiled, so that it cannot go stale."""
    records = (entry.record for entry in find(with_records(state)))
    if any(isinstance(x, RuleState) and _marks(x) for x in records):
        raise NotCompiled
    return (_eval_params(state, params, name),)


def _marks(state: RuleState) -> list[str]:
    """The scalars that name a user's rule with an `eval_weights`."""
    return [name for name in state.scalars if name.startswith("eval_weights_of_")]


def _eval_params(state: Tree, params: Tree, name: str | None) -> Tree:
    state = with_records(state)
    keepers = _keepers(exactly([entry for entry, _ in _keepers(find(state, name))], name))
    if name is not None and not keepers:
        known = [entry.name for entry, _ in _keepers(find(state))]
        raise ValueError(f"eval_params: {name!r} keeps no weights. The links that do: {known}.")
    keepers = _best(keepers)

    layout = Layout(params)
    arrays, chosen = trainable(layout), Arrays()
    with standard_promotion():
        for entry, kept in keepers:
            weights = _weights(entry, kept, layout, arrays)
            if chosen.keys() & weights.keys():
                names = [e.name for e, _ in keepers]
                raise ValueError(f"eval_params: {names} each keep weights. Pick one with name=.")
            chosen |= weights
        # A Python number that no link keeps stays as it is. The rest are copies, so that they
        # outlive a donated state.
        weights = without(arrays, layout.select(lambda x: isinstance(x, float | complex))) | chosen
        return layout.replace(map_leaves(lambda w, p: jnp.copy(cast_like(w, p)), weights, arrays))


def _rule_weights(state: RuleState) -> EvalWeights | None:
    """The weights from a rule's `eval_weights`. Of a rule that was redefined, the last counts."""
    owners = (rule._owner_of("eval_weights") for rule in rules_for(state))
    rules = {owner.__module__: owner for owner in owners if owner is not RuleHooks}
    if len(rules) > 1 or (_marks(state) and not rules):
        raise ValueError(
            f"eval_params needs exactly one rule for the state with {list(state.scalars)}, but "
            f"found {len(rules)} in {list(rules)}. Import that rule, and give it a name of its own."
        )
    if not rules:
        return None
    (rule,) = rules.values()
    return EvalWeights(Rank.RULE, state.slots, functools.partial(_for_leaf, rule, state.scalars))


def _for_leaf(rule: type[RuleHooks], scalars: dict[str, Array], stored: Stored, p: Array) -> Array:
    """Calls a rule's `eval_weights` on one leaf's slots."""
    # A stacked state, as from `vmap` or `pmap`, has a value of each scalar for each member.
    if scalars and all(jnp.ndim(x) and jnp.shape(x)[:1] == p.shape[:1] for x in scalars.values()):
        return jax.vmap(functools.partial(_for_leaf, rule))(scalars, stored, p)
    h = Hyper(**{name: jnp.ravel(x)[0] for name, x in scalars.items()})
    return rule.eval_weights(widen(p), Slots(stored), h)
