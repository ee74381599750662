"""Finds a rule's `eval_weights` from its state alone, which is all that `eval_params` is given.

A state does not say which rule made it. So a rule with that hook is known by the names of its
scalars, one of which is added to name the rule.
"""

import functools

import jax
import jax.numpy as jnp
from jax import Array

from optx._arrays.dtypes import widen
from optx._arrays.slots import Slots, Stored
from optx._core.records import EvalWeights, Rank
from optx._core.rule.hooks import RuleHooks
from optx._core.rule.hyper import Hyper
from optx._core.rule.rule import LeafRule, subclasses
from optx._core.rule.state import RuleState


def rule_weights(state: RuleState) -> EvalWeights | None:
    # A notebook may define a rule many times. The last definition in each module counts.
    rules = {
        owner.__module__: owner
        for cls in subclasses(LeafRule)
        if cls._scalars().keys() == state.scalars.keys()
        and (owner := next(x for x in cls.__mro__ if "eval_weights" in vars(x))) is not RuleHooks
    }
    marks = [name for name in state.scalars if name.startswith("eval_weights_of_")]
    if len(rules) > 1 or (marks and not rules):
        raise ValueError(
            f"eval_params needs exactly one rule for the state with {list(state.scalars)}, but "
            f"found {len(rules)} in {list(rules)}. Import that rule, and give it a name of its own."
        )
    if not rules:
        return None
    (rule,) = rules.values()
    formula = functools.partial(_for_leaf, rule, state.scalars)
    return EvalWeights(Rank.RULE, state.slots, formula)


def _for_leaf(rule: type[RuleHooks], scalars: dict[str, Array], stored: Stored, p: Array) -> Array:
    # A stacked state, as from `vmap` or `pmap`, has a value of each scalar for each member.
    if scalars and all(jnp.ndim(x) and jnp.shape(x)[:1] == p.shape[:1] for x in scalars.values()):
        return jax.vmap(functools.partial(_for_leaf, rule))(scalars, stored, p)
    h = Hyper(**{name: jnp.ravel(x)[0] for name, x in scalars.items()})
    return rule.eval_weights(widen(p), Slots(stored), h)
