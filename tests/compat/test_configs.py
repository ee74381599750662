"""Optimizers that Hydra and ml_collections build."""

import pathlib
import re

import jax.numpy as jnp
import ml_collections
import optax
import pytest
import yaml
from hydra.utils import instantiate
from omegaconf import OmegaConf

import optx
from optx._config.base import Config
from tests.helpers import assert_close


def as_config(value):
    """What a user would write in YAML for this object."""
    if isinstance(value, optx.chain):
        named = {k: as_config(x) for k, x in value.links if k}
        return {
            "_target_": "optx.chain",
            "_args_": [as_config(x) for k, x in value.links if not k],
        } | named
    if isinstance(value, Config):
        return {"_target_": f"optx.{type(value).__name__}"} | as_config(value._fields())
    if isinstance(value, dict):
        return {key: as_config(x) for key, x in value.items()}
    return [*map(as_config, value)] if isinstance(value, list | tuple) else value


@pytest.mark.catalog(cheap=True, skip="holds_code")
def test_hydra_builds_the_catalogue(tx):
    if type(tx).__module__.startswith("optx"):
        assert instantiate(OmegaConf.create(as_config(tx))) == tx


def test_hydra_builds_schedules_routes_and_links_of_optax():
    steps = optx.piecewise_constant_schedule(1.0, {5: 0.5})
    rate = optx.join_schedules([optx.linear_schedule(0.1, 1.0, 2), steps], [2])
    routes = optx.by_path({"w": optx.MatrixAxes(inputs=(0,), outputs=(1,))}, "adamw")
    tx = optx.chain(
        optx.freeze({"w": False}), optx.muon(rate, muon_weight_dimension_numbers=routes)
    )
    assert instantiate(OmegaConf.create(as_config(tx))) == tx

    theirs, params = {"_target_": "optax.sgd", "learning_rate": 1.0}, {"w": jnp.ones(2)}
    for config in [
        {"_target_": "optx.partition", "transforms": {"a": theirs}, "param_labels": {"w": "a"}},
        {"_target_": "optx.named_chain", "_args_": [["a", theirs]]},
        {"_target_": "optx.skip_nonfinite", "inner": theirs},
    ]:
        tx = instantiate(OmegaConf.create(config))
        assert_close(tx.step(params, params, tx.init(params))[0], {"w": jnp.zeros(2)})


def test_a_config_dict_keeps_its_order():
    rules = {"z*": False, "*": True}
    config = ml_collections.ConfigDict(
        {"rules": rules, "adamw": {"learning_rate": 0.1, "mask": {"a": {"b": True}}}}
    )
    assert optx.by_path(config.rules, None) == optx.by_path(rules, None)
    assert optx.adamw(**config.adamw) == optx.adamw(0.1, mask={"a": {"b": True}})
    with pytest.raises(ValueError, match="forgotten the order"):
        optx.by_path(ml_collections.FrozenConfigDict(rules), None)


@pytest.mark.parametrize(
    "text, hint", [("1.0e5", r"write 1\.0e\+05"), ("1e-3", r"write 1\.0e-03"), ("None", "null")]
)
def test_a_string_from_yaml(text, hint):
    with pytest.raises(TypeError, match=hint):
        optx.sgd(yaml.safe_load(text))


def test_each_name_of_optax_exists_or_says_what_to_write():
    for name in {*optax.__all__, "safe_int32_increment", "TransformUpdateFn"} - {*optx.__all__}:
        with pytest.raises(AttributeError, match=r"[Ww]rite|A state is a dict"):
            getattr(optx, name)


def test_the_file_in_the_manual():
    page = (pathlib.Path(__file__).parents[2] / "docs/migrating.md").read_text()
    tx = instantiate(OmegaConf.create(re.search(r"```yaml\n(.*?)```", page, re.DOTALL)[1]))
    adamw = optx.adamw(
        optx.cosine_decay_schedule(3e-4, 10_000), mask=optx.by_path({"*bias": False}, True)
    )
    assert tx == optx.skip_nonfinite(optx.chain(optx.clip_by_global_norm(1.0), adamw))
