"""Tags say what sets an entry of the catalogue apart, for the tests that treat it differently.

A test reads them from the fixture `tags`, as in `if tags.loss_scale:`, or selects entries with
`@pytest.mark.catalog(only="remedy")` or `skip="remedy"`. A misspelt tag is an error.
"""

import collections

# For each tag, the entries that have it. A tag that is named after a transformation means that the
# entry holds one, at any depth.
TAGGED = {
    "ema": {
        "averages-bfloat16",
        "chain",
        "ema",
        "fused",
        "kahan",
        "master_weights",
        "record_norms",
        "skip_nonfinite",
    },
    "kahan": {"kahan", "kahan-accumulate-scale"},
    "loss_scale": {"kahan-accumulate-scale", "loss_scale", "scale-rounding-accumulate"},
    "master_weights": {"guard-accumulate-master", "master-accumulate-guard", "master_weights"},
    "muon": {"muon", "muon-options"},
    "offload": {"offload"},
    "project": {"project"},
    "record_norms": {"record_norms"},
    "skip_nonfinite": {
        "fused",
        "guard-accumulate-master",
        "master-accumulate-guard",
        "skip_nonfinite",
    },
    "skip_spikes": {"skip_spikes"},
    "stochastic_rounding": {"scale-rounding-accumulate", "stochastic_rounding"},
    # The leaf "b" is frozen.
    "freezes_b": {"freeze", "partition"},
    # A rule with no learning rate, chained with the `scale` that `step` needs after it.
    "given_a_rate": {"scale_by_adam"},
    # `jax.grad` through its step is an error.
    "has_no_derivative": {"int8-state", "soap"},
    # An argument is a Python callable, which a configuration file cannot hold.
    "holds_code": {"inject_hyperparams", "project"},
    # `state_dtype` is set, so the state is rounded at random to fewer than 32 bits.
    "narrow_state": {"averages-bfloat16", "bfloat16-state", "bfloat16-sum", "int8-state"},
}
# It may skip a step.
TAGGED["guard"] = TAGGED["loss_scale"] | TAGGED["skip_nonfinite"] | TAGGED["skip_spikes"]
# A wrapper keeps the steps that are too small for 16-bit weights.
TAGGED["remedy"] = TAGGED["kahan"] | TAGGED["master_weights"] | TAGGED["stochastic_rounding"]

Tags = collections.namedtuple("Tags", TAGGED)


def tags_of(entry):
    """For each tag, whether the entry of this name has it."""
    return Tags(*(entry in entries for entries in TAGGED.values()))
