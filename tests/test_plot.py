import itertools

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import pytest

import optx

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning", "error::UserWarning")


@pytest.fixture(autouse=True)
def no_figures_left():
    plt.close("all")
    yield
    plt.close("all")


@pytest.fixture
def ax(no_figures_left):
    return plt.subplots()[1]


def test_schedule(ax):
    assert optx.plot.schedule(optx.linear_schedule(1.0, 0.0, 4), 5, label="line", ax=ax) is ax
    np.testing.assert_allclose(ax.lines[0].get_ydata(), [1, 0.75, 0.5, 0.25, 0, 0])
    assert len(optx.plot.schedule(lambda step: 0.1, 10**6).lines[0].get_xdata()) <= 2000


def test_history_marks_skipped_steps(ax):
    tx = optx.skip_nonfinite(optx.chain(optx.clip_by_global_norm(1.0), optx.sgd(0.1)))
    state, log = tx.init(0.0), []
    for grad in (2.0, np.nan, 3.0):
        state = tx.update(grad, state)[1]
        log.append(optx.metrics(state))
    assert optx.plot.history(log, "grad_norm", ax=ax) is ax
    assert list(ax.lines[0].get_ydata()) == [2, 2, 3]
    assert [segment[0, 0] for segment in ax.collections[0].get_segments()] == [2]
    assert len(optx.plot.history({key: [e[key] for e in log] for key in log[0]}).lines) == 2
    with pytest.raises(ValueError, match="no 'typo'"):
        optx.plot.history(log, "typo")


def test_paths_stay_in_view_when_one_diverges(ax):
    optimizers = {"calm": optx.sgd(0.25), "wild": optx.sgd(50.0)}
    assert optx.plot.paths(lambda p: p @ p, optimizers, [1, 2], 40, ax=ax) is ax
    np.testing.assert_allclose(ax.lines[0].get_xydata()[:3], [[1, 2], [0.5, 1], [0.25, 0.5]])
    assert np.abs([ax.get_xlim(), ax.get_ylim()]).max() < 5
    with pytest.raises(ValueError, match="start must be a point"):
        optx.plot.paths(sum, optimizers, [1, 2, 3])


def test_a_search_has_a_path(ax):
    optx.plot.paths(lambda p: p[0] ** 2 + 10 * p[1] ** 2, {"lbfgs": optx.lbfgs()}, [2, 1], 9, ax=ax)
    np.testing.assert_allclose(ax.lines[0].get_xydata()[[0, -1]], [[2, 1], [0, 0]], atol=1e-5)


def norms_of_a_run(leaves, steps):
    rng = np.random.default_rng(0)
    return {
        f"record_norms/layers/{leaf}/{metric}": rng.uniform(1, 2, steps) * (leaf + 1)
        for leaf in sorted(range(leaves), key=str)
        for metric in ("grad_norm", "update_norm", "param_norm")
    }


def row_labels(ax):
    """The labels, after checking that none overlaps the next."""
    ax.figure.canvas.draw()
    boxes = [label.get_window_extent() for label in ax.get_yticklabels()]
    assert all(upper.y0 >= lower.y1 for upper, lower in itertools.pairwise(boxes))
    return [label.get_text() for label in ax.get_yticklabels()]


def test_many_norms_get_a_labelled_row_each(ax):
    log = norms_of_a_run(150, 20)
    own = optx.plot.history(log, "update_norm")
    assert row_labels(own) == [str(leaf) for leaf in range(150)]
    rows = [log[f"record_norms/layers/{leaf}/update_norm"] for leaf in range(150)]
    np.testing.assert_array_equal(own.images[0].get_array(), rows)
    assert optx.plot.history(log, ax=ax) is ax
    assert ax.images[0].get_array().shape == (150, 20)
    assert 15 < len(row_labels(ax)) < 150


def test_a_heat_map_keeps_one_bad_step_in_sight(ax):
    log = norms_of_a_run(12, 10_000) | {"skip_spikes/skipped": np.arange(1, 10_001) == 7778}
    log["record_norms/layers/3/grad_norm"][7777] = 1e6
    log["record_norms/layers/4/grad_norm"][7777] = np.nan
    log["record_norms/layers/5/grad_norm"][:] = 0
    cells = optx.plot.history(log, "grad_norm", ax=ax).images[0].get_array()
    assert cells[3].max() == 1e6 and cells[4].mask.sum() == 1 and cells[5].mask.all()
    assert list(ax.lines[0].get_xdata()) == [7778]
    assert ax.images[0].norm.vmax < 100


def test_norms_that_are_all_zero_can_be_drawn(ax):
    log = {key: 0 * values for key, values in norms_of_a_run(12, 1).items()}
    assert len(row_labels(optx.plot.history(log, ax=ax))) == 12


def test_a_glob_picks_a_few_norms_as_lines(ax):
    optx.plot.history(norms_of_a_run(150, 5), "*/14?/param_norm", ax=ax)
    assert len(ax.lines) == 10 and not ax.images


def run(tx, steps=40, bad=(), seed=0):
    """A scan's log of a real optimizer, whose gradient is NaN at the steps in `bad`."""

    def step(carry, number):
        loss, grads = jax.value_and_grad(lambda p: sum(x @ x for x in p.values()))(carry[0])
        spoil = jnp.where(jnp.isin(number, jnp.asarray(bad, int)), jnp.nan, 1)
        carry = tx.step(jax.tree.map(lambda g: spoil * g, grads), *carry)
        return carry, {"loss": loss} | optx.metrics(carry[1])

    params = {name: jnp.full(2, 1.0 + seed + i) for i, name in enumerate("abc")}
    return jax.lax.scan(step, (params, tx.init(params)), jnp.arange(1, steps + 1))[1]


def entries_of(log):
    return [dict(zip(log, values)) for values in zip(*map(np.asarray, log.values()))]


def drawn(ax):
    return {line.get_label(): line.get_xydata().T.tolist() for line in ax.lines}


def marks(ax):
    return [segment[0, 0] for lines in ax.collections for segment in lines.get_segments()]


def legend_is_clear_of(ax, legend):
    ax.figure.canvas.draw()
    box, page = legend.get_window_extent(), ax.figure.bbox
    return not box.overlaps(ax.bbox) and page.contains(*box.p0) and page.contains(*box.p1)


SGD = optx.sgd(0.01)


@pytest.mark.parametrize("gap", [{}, {"val": None}, {"val": np.nan}, {"val": "n/a"}])
@pytest.mark.parametrize("first", [1, 5])
def test_a_rare_metric_is_drawn_where_it_exists(gap, first):
    log = [{"loss": 1.0} | ({"val": i} if i % 5 == first % 5 else gap) for i in range(1, 16)]
    at = list(range(first, 16, 5))
    assert drawn(optx.plot.history(log))["val"] == [at, at]
    assert drawn(optx.plot.panels(log, "val").axes[0])["val"] == [at, at]
    columns = {key: [entry.get(key) for entry in log] for key in ("loss", "val")}
    assert drawn(optx.plot.history(columns))["val"] == [at, at]


def test_what_is_no_metric_is_ignored():
    log = [
        {"loss": value, "note": "7", "image": np.ones((2, 2)), "ids": [1] * n, "eval": {"acc": n}}
        for n, value in enumerate([3, np.float16(2), jnp.bfloat16(1)], 1)
    ]
    expected = {"loss": [[1, 2, 3], [3, 2, 1]], "eval/acc": [[1, 2, 3], [1, 2, 3]]}
    assert drawn(optx.plot.history(log)) == expected


@pytest.mark.parametrize(
    "tx",
    [
        optx.skip_nonfinite(SGD),
        optx.skip_nonfinite(optx.chain(optx.clip_by_global_norm(1.0), SGD)),
        optx.chain(optx.skip_nonfinite(SGD), optx.ema(0.9)),
        optx.loss_scale(optx.skip_nonfinite(SGD)),
    ],
    ids=["guard", "two counts", "a count outside", "two guards"],
)
def test_the_step_includes_skipped_steps_however_the_log_was_thinned(tx):
    log, steps = entries_of(run(tx, 200, bad=(1, 35, 100, 101, 170))), list(range(1, 201))
    for part, skipped in [
        (slice(None), [1, 35, 100, 101, 170]),
        (slice(9, None, 10), [40, 100, 110, 170]),
        (slice(150, None), [170]),
        (slice(180, None, 5), []),
    ]:
        ax = optx.plot.history(log[part], "loss")
        assert drawn(ax)["loss"][0] == steps[part]
        assert marks(ax) == skipped


@pytest.mark.parametrize(
    ("tx", "skipped"),
    [
        (optx.accumulate(SGD, 4), []),
        (optx.skip_nonfinite(optx.accumulate(SGD, 4)), [7, 38]),
        (optx.accumulate(optx.skip_nonfinite(SGD), 4), [8, 40]),
    ],
)
@pytest.mark.parametrize("start", [0, 21])
def test_a_log_of_every_call_of_accumulate_counts_calls(tx, skipped, start):
    ax = optx.plot.history(entries_of(run(tx, 60, bad=(7, 38)))[start:], "loss")
    assert drawn(ax)["loss"][0] == list(range(start + 1, 61))
    assert marks(ax) == [step for step in skipped if step > start]


@pytest.mark.parametrize(("window", "updates"), [(4, 50), (16, 12)])
def test_a_thinned_log_of_accumulate_counts_updates(window, updates):
    log = entries_of(run(optx.accumulate(SGD, window), 200))[9::10]
    steps = drawn(optx.plot.history(log, "loss"))["loss"][0]
    assert steps[-1] == updates and (np.diff(steps) > 0).all()


@pytest.mark.parametrize(
    ("log", "steps"),
    [
        ([{"step": 5 * i, "sgd/count": i} for i in (0, 1, 3)], [0, 5, 15]),
        ([{"sgd/count": count} for count in (1000, 1001, 1002)], [1000, 1001, 1002]),
        ([{"sgd/count": count} for count in (1, 10, 100)], [1, 10, 100]),
        ([{"adam/count": 10}, {"adam/count": 20}, {"sgd/count": 10}], [10, 20, 30]),
        ([{}, {"sgd/count": 12}, {}, {"sgd/count": 14}, {}], [11, 12, 13, 14, 15]),
        ([{"step": "warm-up"}, {"step": "decay"}], [1, 2]),
        ([{"sgd/count": 7}], [7]),
    ],
    ids=["own", "resumed", "uneven", "new state", "rare count", "no number", "one entry"],
)
def test_steps(log, steps):
    lines = drawn(optx.plot.history([entry | {"loss": 1.0} for entry in log]))
    assert lines == {"loss": [steps, [1] * len(steps)]}


def test_an_entry_of_its_own_belongs_to_the_step_before():
    log = []
    for count in (10, 20, 30, 40):
        log.append({"sgd/count": count, "sgd/learning_rate": count / 10})
        log += [{"val": 1.0}] * (count % 20 == 0)
    assert drawn(optx.plot.history(log))["val"][0] == [20, 40]
    assert drawn(optx.plot.panels(log, x="learning_rate").axes[0])["val"][0] == [2, 4]


def test_arrays_of_unequal_length_keep_their_own_numbering():
    lines = drawn(optx.plot.history({"sgd/count": [10, 20, 30], "a": [1, 2, 3], "b": [4, 5]}))
    assert lines == {"a": [[10, 20, 30], [1, 2, 3]], "b": [[1, 2], [4, 5]]}


@pytest.mark.parametrize("layout", ["vmap of scan", "scan of vmap", "entries"])
def test_each_run_of_a_vmap_is_a_line(layout):
    tx = optx.skip_nonfinite(SGD)
    log = jax.vmap(lambda seed: run(tx, bad=[10 + 5 * seed], seed=seed))(jnp.arange(3))
    losses, by_step = log["loss"].tolist(), jax.tree.map(jnp.transpose, log)
    log = {"vmap of scan": log, "scan of vmap": by_step, "entries": entries_of(by_step)}[layout]
    ax = optx.plot.history(log, "loss")
    assert drawn(ax) == {f"run {i}": [list(range(1, 41)), losses[i]] for i in range(3)}
    assert marks(ax) == [10, 15, 20]
    assert drawn(optx.plot.panels(log, "loss").axes[0])["loss"][1] == losses[1]


def test_a_scan_over_epochs_is_one_run():
    log = run(SGD)
    by_epoch = jax.tree.map(lambda x: x.reshape(4, 10), log)
    assert drawn(optx.plot.history(by_epoch)) == drawn(optx.plot.history(log))


@pytest.mark.parametrize("shape", [(3, 40), (40, 3)])
def test_runs_are_found_without_a_count(shape):
    ax = optx.plot.history({"loss": np.ones(shape)})
    assert [len(line.get_xdata()) for line in ax.lines] == [40] * 3


@pytest.mark.parametrize("is_own_figure", [True, False])
def test_the_default_with_a_few_leaves_is_readable(ax, is_own_figure):
    log = run(optx.record_norms(optx.chain(optx.clip_by_global_norm(1.0), SGD)))
    ax = optx.plot.history(log, ax=None if is_own_figure else ax)
    assert {key for key in drawn(ax) if "record" in key} == {
        f"record_norms/{leaf}/grad_norm" for leaf in "abc"
    }
    assert len({line.get_color() for line in ax.lines}) == len(ax.lines) == 6
    assert legend_is_clear_of(ax, ax.get_legend())


def test_the_legend_names_norms_briefly_and_keeps_the_callers_lines(ax):
    ax.plot([1, 2], label="mine")
    optx.plot.history(norms_of_a_run(2, 5), "grad_norm", ax=ax)
    assert [text.get_text() for text in ax.get_legend().texts] == ["mine", "0", "1"]


def test_a_heat_map_spans_the_logged_steps():
    log = norms_of_a_run(12, 20) | {"sgd/count": np.arange(10, 201, 10)}
    assert optx.plot.history(log).images[0].get_extent()[:2] == [5, 205]


STACK = "record_norms/blocks/grad_norm"


def stacked_log(steps, layers, runs=()):
    """Layer 2 is a hundred times too small."""
    norms = np.random.default_rng(0).uniform(1, 1.2, (*runs, steps, layers))
    norms[..., 2] /= 100
    count = np.broadcast_to(np.arange(1, steps + 1), (*runs, steps))
    return {"loss": 1 / count, "sgd/count": count, STACK: norms}


@pytest.mark.parametrize("keys", [(STACK, "sgd/count"), (STACK, "loss")])
@pytest.mark.parametrize("form", [dict, entries_of])
@pytest.mark.parametrize("steps", [3, 4, 30])
def test_layers_are_not_taken_for_runs(form, keys, steps):
    log = stacked_log(steps, 4)
    expected = {f"layer {i}": [list(range(1, steps + 1)), list(log[STACK][:, i])] for i in range(4)}
    log = form({key: log[key] for key in keys})
    assert drawn(optx.plot.history(log, "grad_norm")) == expected
    assert drawn(optx.plot.panels(log, "grad_norm").axes[0]) == expected


def test_a_stack_has_a_row_for_each_layer():
    log = stacked_log(30, 4) | {"record_norms/head/grad_norm": np.ones(30)}
    ax = optx.plot.history(log)
    assert row_labels(ax) == ["blocks[0]", "blocks[1]", "blocks[2]", "blocks[3]", "head"]
    np.testing.assert_array_equal(ax.images[0].get_array()[:4], log[STACK].T)


@pytest.mark.parametrize("as_entries", [False, True])
def test_layers_under_vmap_show_their_median_and_the_odd_one(as_entries):
    log = stacked_log(5, 5, runs=(5,))
    medians = np.median(log[STACK], axis=0).T
    if as_entries:
        log = entries_of({key: values.swapaxes(0, 1) for key, values in log.items()})
    ax = optx.plot.panels(log, "grad_norm").axes[0]
    np.testing.assert_array_equal([line.get_ydata() for line in ax.lines], medians)
    assert "layer 2 stands out" in ax.get_title()
    with pytest.raises(ValueError, match=r"plot\.panels"):
        optx.plot.history(log, "grad_norm")


def test_panels_keep_a_colour_for_each_run():
    adam = entries_of(run(optx.adam(0.1)))
    runs = {"sgd": run(SGD), "adam": [entry | {"val": 1.0} for entry in adam]}
    figure = optx.plot.panels(runs)
    assert [ax.get_title() for ax in figure.axes] == ["loss", "learning_rate", "val"]
    colours = [{line.get_label(): line.get_color() for line in ax.lines} for ax in figure.axes]
    assert colours == [{"sgd": "C0", "adam": "C1"}] * 2 + [{"adam": "C1"}]
    (legend,) = figure.legends
    assert [text.get_text() for text in legend.texts] == ["sgd", "adam"]
    assert all(legend_is_clear_of(ax, legend) and not ax.get_legend() for ax in figure.axes)


def test_many_runs_have_distinct_colours_and_short_names():
    figure = optx.plot.panels({rate: {"loss": [1, rate]} for rate in np.logspace(-3, 0, 14)})
    (ax,) = figure.axes
    assert len({line.get_color() for line in ax.lines}) == 14
    assert list(drawn(ax))[:2] == ["0.001", "0.0017"]
    assert legend_is_clear_of(ax, figure.legends[0])


def test_seeds_are_a_median_in_a_band():
    (ax,) = optx.plot.panels({"loss": np.array([[1, 2], [2, 4], [9, np.nan]])}).axes
    assert drawn(ax) == {"loss": [[1, 2], [2, 3]]}
    band, ends = ax.collections
    assert set(map(tuple, band.get_paths()[0].vertices)) == {(1, 1), (1, 9), (2, 2), (2, 4)}
    assert ends.get_offsets().tolist() == [[1, 9]]


def test_many_norms_are_a_heat_map_for_each_run():
    figure = optx.plot.panels({"a": norms_of_a_run(12, 20), "b": norms_of_a_run(8, 5)})
    assert [ax.images[0].get_array().shape for ax in figure.axes[:2]] == [(12, 20), (8, 5)]


def test_a_range_test_has_a_logarithmic_rate():
    log = run(optx.sgd(optx.exponential_decay(1e-5, 15, 10.0)), 120)
    (ax,) = optx.plot.panels(log, x="learning_rate").axes
    assert drawn(ax)["loss"][0] == log["sgd/learning_rate"].tolist()
    assert ax.get_xscale() == "log" and ax.get_ylim()[1] < 100 * log["loss"][0]
    narrow = {"loss": [3, 2, 1], "rate": [0.1, 0.2, 0.3]}
    assert optx.plot.panels(narrow, x="rate").axes[0].get_xscale() == "linear"


@pytest.mark.parametrize(
    "wild",
    [
        [2, 3, *[np.nan] * 28],
        [2, 3, *[np.inf] * 28],
        [2, 3, *[1e30] * 28],
        [1e30] * 30,
        [np.nan] * 30,
        np.logspace(0, 300, 30),
        np.logspace(8, 38, 30),
    ],
)
@pytest.mark.parametrize("name", ["loss", "grad_norm"])
def test_a_diverged_run_leaves_the_axes(wild, name):
    calm = np.linspace(2, 1, 30)
    seeds = {name: np.array([calm, wild, calm])}
    for ax in (
        optx.plot.panels({"calm": {name: calm}, "wild": {name: wild}}).axes[0],
        optx.plot.panels(seeds).axes[0],
        optx.plot.history(seeds),
    ):
        ax.figure.canvas.draw()
        low, high = ax.get_ylim()
        assert 0.5 < low < 1 and 2 < high < 4


def test_a_noise_scale_shows_between_its_gaps():
    scale = [np.nan, np.nan, 5, 6, np.inf, 8, 9]
    (ax,) = optx.plot.panels({"accumulate/noise_scale": scale}).axes
    np.testing.assert_array_equal(ax.lines[0].get_ydata(), [np.nan, np.nan, 5, 6, np.nan, 8, 9])
    assert 4 < ax.get_ylim()[0] < ax.get_ylim()[1] < 10
    optx.plot.panels({"accumulate/noise_scale": [np.nan] * 3}).canvas.draw()


COSINE = np.cos(np.linspace(0, np.pi / 2, 1000, endpoint=False)) ** 2


@pytest.mark.parametrize("key", ["adamw/learning_rate", "record_norms/w/update_norm"])
def test_a_log_axis_leaves_out_the_tail_of_a_cosine(key):
    (ax,) = optx.plot.panels({peak: {key: peak * COSINE} for peak in (1.0, 0.1, 0.01)}).axes
    assert ax.get_yscale() == "log" and 1e-5 < ax.get_ylim()[0] < 1e-3
    ax = optx.plot.history({f"a/{key}": COSINE, f"b/{key}": 0.01 * COSINE})
    assert ax.get_yscale() == "log" and 1e-5 < ax.get_ylim()[0] < 1e-3


@pytest.mark.parametrize(
    ("key", "values"), [("loss", COSINE), ("learning_rate", np.geomspace(1e-7, 1, 100))]
)
def test_a_log_axis_holds_a_falling_loss_and_a_range_test(key, values):
    (ax,) = optx.plot.panels({key: values}).axes
    assert ax.get_yscale() == "log" and ax.get_ylim()[0] < values.min()


@pytest.mark.parametrize(
    ("frozen", "words"),
    [
        ([0], "layer 0"),
        ([0, 1], "layers 0, 1"),
        ([0, 1, 2, 3], "layers 0 to 3"),
        ([0, 1, 2, 5], "4 layers"),
    ],
)
def test_frozen_layers_are_named_and_do_not_flatten_a_sweep(frozen, words):
    key, norms = "record_norms/w/update_norm", np.ones((20, 6))
    norms[:, frozen] = 0
    runs = {rate: {"loss": np.ones(20), key: rate * norms} for rate in (0.001, 1.0)}
    for ax in optx.plot.panels(runs, key).axes[:2]:
        assert ax.get_yscale() == "log" and ax.get_title().endswith(f"\n{words} at zero")


def test_the_start_of_an_update_that_diverges_is_not_taken_for_a_tail():
    (ax,) = optx.plot.panels({"update_norm": np.r_[1, 10, 100, np.full(97, 1e12)]}).axes
    assert ax.get_ylim()[0] < 1 < 100 < ax.get_ylim()[1] < 1e12


def test_a_heat_map_explains_its_grey_cells_and_counts_whole_steps():
    log = {f"record_norms/{i}/update_norm": np.full(5, float(i)) for i in range(12)}
    ax = optx.plot.history(log)
    assert "grey is zero" in ax.get_xlabel() and not (ax.get_xticks() % 1).any()


LOG = {"loss": [1, 2], "a/rate": [1, 2], "b/rate": [3, 4]}


@pytest.mark.parametrize(
    ("draw", "error", "message"),
    [
        (lambda: optx.plot.history([]), ValueError, "log is empty"),
        (lambda: optx.plot.history([1.0, 2.0]), TypeError, "a dict for each step"),
        (lambda: optx.plot.history({"a": LOG}), TypeError, r"with plot\.panels"),
        (lambda: optx.plot.panels({"a": LOG, "b": []}), ValueError, r"runs\['b'\] is empty"),
        (lambda: optx.plot.panels(LOG, "typo"), ValueError, "no 'typo'. It has .*'loss'"),
        (lambda: optx.plot.panels({"a": LOG}, x="typo"), ValueError, "x, in 'a'.*no 'typo'"),
        (lambda: optx.plot.panels(LOG, x="rate"), ValueError, "could be any of"),
        (lambda: optx.plot.panels(LOG, ["loss"]), TypeError, "a string of its own"),
        (lambda: optx.plot.panels({"sgd/count": [1, 2]}), ValueError, "only counters"),
        (lambda: optx.plot.panels({"loss": np.ones((2, 3, 4))}), ValueError, "axis of runs"),
    ],
)
def test_mistakes_are_explained_and_leave_no_figure(draw, error, message):
    with pytest.raises(error, match=message):
        draw()
    assert not plt.get_fignums()


def test_names_stay_text():
    log = {name: np.arange(1.0, 4) for name in ("cost$_$", "_runtime")}
    ax = optx.plot.history(log, list(log))
    assert [text.get_text() for text in ax.get_legend().get_texts()] == list(log)
    layers = {f"record_norms/{name}/grad_norm": np.ones((3, 2)) for name in log}
    for figure in (
        ax.figure,
        optx.plot.panels({"_a": log | layers, "$_$": log | layers}),
        optx.plot.panels(layers),
    ):
        figure.canvas.draw()
    assert "$_$" not in optx.summary(optx.sgd(0.1), {"cost$_$": np.ones(2)})._repr_html_()
    assert "$_$" not in optx.freeze({"cost$_$": True})._repr_html_()
