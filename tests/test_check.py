"""`python -m optx`. CI also runs the whole of it from a wheel."""

import types

import jax
import jax.numpy as jnp
import pytest

import optx
from optx import __main__ as report
from optx._check import checks, timing


@pytest.fixture
def untimed(monkeypatch):
    monkeypatch.setattr(timing, "works", dict)


def statuses(printed):
    return {x[:28].strip(): x[28:].split()[0] for x in printed.splitlines() if x.startswith("  ")}


@pytest.mark.full
def test_a_broken_rule_fails_and_the_rest_go_on(untimed, monkeypatch, capsys):
    def crash(*_):
        raise RuntimeError("out of memory")

    apply = optx.momentum.apply
    monkeypatch.setattr(optx.momentum, "apply", staticmethod(lambda *x: 1.001 * apply(*x)))
    monkeypatch.setattr(optx, "lookahead", crash)
    monkeypatch.setattr(checks, "ONE_DEVICE", dict([*checks.ONE_DEVICE.items()][1:5]))
    monkeypatch.setattr(checks, "SEVERAL_DEVICES", {})
    jax.clear_caches()
    assert report.main([]) == 1
    jax.clear_caches()
    printed = capsys.readouterr().out
    expected = {"momentum": "FAILED", "adamw": "ok", "lookahead": "FAILED", "ema": "ok"}
    assert statuses(printed) == expected and "out of memory" in printed


@pytest.mark.full  # the test above covers the report
def test_every_check_passes(untimed, capsys):
    with jax.transfer_guard("disallow"), jax.debug_nans(True):
        assert report.main([]) == 0
    assert list(statuses(capsys.readouterr().out).values()) == ["ok"] * 19


@pytest.mark.parametrize(
    ("check", "name", "wrong"),
    [
        ("lookahead", "lookahead", lambda real: lambda inner, _, share: real(inner, 10, share)),
        ("clip on huge gradients", "clip_by_global_norm", lambda real: optx.clip_by_block_rms),
        ("8-bit state, bias", "adam", lambda real: lambda lr, **x: real(1.05 * lr, **x)),
        ("adamw", "adamw", lambda real: lambda lr, **x: real(1.001 * lr, **x)),
        ("master weights", "master_weights", lambda real: lambda inner: inner),
        ("kahan", "kahan", lambda real: lambda inner: inner),
        ("size of narrow state", "adam", lambda real: lambda lr, state_dtype: real(lr)),
        ("muon", "muon", lambda real: lambda lr: real(lr, beta=0.94)),
    ],
)
@pytest.mark.full
def test_a_near_miss_fails(check, name, wrong, monkeypatch):
    monkeypatch.setattr(optx, name, wrong(getattr(optx, name)))
    error_of, limit = checks.ONE_DEVICE[check]
    assert error_of() > limit


@pytest.mark.parametrize(
    "error",
    [lambda x: 1e-4, lambda x: -1e-4, lambda x: jnp.where(abs(x) < 0.02, 1e-4, -1e-4)],
    ids=["high", "low", "opposite for the two moments"],
)
@pytest.mark.full
def test_functions_as_inexact_as_a_tpus_pass(error, untimed, monkeypatch):
    for name, exact in {"expm1": jnp.expm1, "tanh": jnp.tanh}.items():
        monkeypatch.setattr(jnp, name, lambda x, exact=exact: exact(x) * (1 + error(x)))
    jax.clear_caches()
    status = report.main([])
    jax.clear_caches()
    assert status == 0


def test_a_step_that_gives_nan_has_no_time(monkeypatch):
    monkeypatch.setattr(timing, "LAYERS", 1)
    monkeypatch.setattr(timing, "sample", lambda steps, **_: (steps["step"](), None))
    with pytest.raises(FloatingPointError):
        timing.measure(optx.sgd(lambda _: jnp.nan), 3, 4)


@pytest.mark.parametrize("gigabytes", [0.5, 4, 80])
def test_the_arrays_fit_a_quarter_of_the_device(gigabytes):
    device = types.SimpleNamespace(memory_stats=lambda: {"bytes_limit": int(gigabytes * 1e9)})
    width = timing.width_for(device)
    # The guarded recipe holds 6 copies, and the stream 3.
    assert 0 < 9 * 4 * timing.LAYERS * width * (width + 1) < gigabytes * 1e9 / 4
