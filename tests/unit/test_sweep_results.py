"""The tables, plots, joins and page of made-up sweeps, whose right answers are known."""

import io
import itertools

import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure
from reports import MARKUP, Page
from scipy import stats

from jaxrl_llm import InputError, Runs, compare
from jaxrl_llm.cli import main
from jaxrl_llm.cli.summary import print_tables
from jaxrl_llm.evaluation.runs import build, lanes_of
from jaxrl_llm.report import sweep_files
from jaxrl_llm.storage.lane_names import name_of

STEPS, EVALS = 20, [0, 10, 20]
RAGGED = {"grpo": {"lr": [0.1, 1.0]}, "mine": {"lr": [0.01, 0.1], "window": [2, 4]}}


def level(place):
    """A lane's reward is this times the step. Its held-out score is highest at a middling one."""
    return place.get("lr", 0) + place.get("window", 0) + 0.01 * place["seed"] ** 2


def held_out(place):
    return 5 - abs(level(place) - 2.2)


def made(own_axes, seeds=range(3), steps=STEPS, fixed=(), edit=None, out=None, **settings):
    places = [
        ({"method": method} if len(own_axes) > 1 else {})
        | dict(zip([*axes, "seed"], x, strict=True))
        for method, axes in own_axes.items()
        for x in itertools.product(*axes.values(), seeds)
    ]
    levels, last = (np.array([f(dict(fixed) | x) for x in places]) for f in (level, held_out))
    arrays = {
        "reward": levels[:, None] * np.arange(1, steps + 1),
        "held_out/reward": last[:, None] * [0, 0.5, 1],
        "held_out": last,
        "diverged": np.zeros(len(places)),
        "last_step": np.full(len(places), steps),
    }
    if edit:
        edit(arrays)
    settings |= {"kind": "sweep", "sweep_steps": steps, "task": settings.get("task", "sums")}
    settings["method_labels"] = list(own_axes)
    settings["methods"] = [{"method": "custom", **dict(fixed)} for _ in own_axes]
    runs = build(places, arrays, settings, eval_steps=[0, steps // 2, steps])
    if out:
        out.mkdir()
        (out / "metrics.npz").write_bytes(lanes_of(runs).as_bytes())
        (out / "config.json").write_text('{"format_version": 1, "settings": {"kind": "sweep"}}')
    return runs


def interval(values):
    return stats.t.interval(0.95, len(values) - 1, np.mean(values), stats.sem(values))


def test_methods_with_their_own_axes_have_a_row_for_each_setting_and_no_other():
    runs = made(RAGGED)
    summary = runs.summary()
    assert summary["window"].tolist() == [None, None, 2, 4, 2, 4]
    assert len(runs.table()) == 18
    row = summary.query("method == 'mine' and lr == 0.01 and window == 4").iloc[0]
    finals = [19.5 * level({"lr": 0.01, "window": 4, "seed": seed}) for seed in range(3)]
    assert (row["low"], row["high"]) == pytest.approx(interval(finals))
    grid = runs.final().sel(seed=0).loc["grpo"]
    assert grid.sel(lr=1.0).values.tolist() == [19.5, 19.5]
    assert grid.sel(lr=0.01).isnull().all()
    assert runs.sel(method="grpo").axes == {"lr": [0.1, 1.0], "seed": [0, 1, 2]}
    assert runs.sel(window=2, lr=0.1).axes["method"] == ["grpo", "mine"]
    with pytest.raises(InputError, match="No lane has"):
        runs.sel(method="grpo", lr=0.01)


def test_the_best_lane_is_of_the_best_setting_by_held_out_score():
    def lucky(arrays):
        arrays["held_out"][0] = 6  # the highest of all, in a poor setting

    runs = made(RAGGED, edit=lucky)
    assert runs.best() == {"method": "mine", "lr": 0.1, "window": 2, "seed": 2}
    assert runs.best("reward") == {"method": "mine", "lr": 0.1, "window": 4, "seed": 2}
    assert made(RAGGED).tuned().summary()["lr"].tolist() == [1.0, 0.1]


def test_a_lane_that_stopped_early_keeps_its_last_held_out_score_in_the_curve():
    def stop(arrays):
        arrays["last_step"][0] = 10
        arrays["reward"][0, 10:] = arrays["held_out/reward"][0, 2] = np.nan

    runs = made({"grpo": {"lr": [1.0]}}, edit=stop)
    assert runs.final().values[0, 0] == 10
    (axes,) = runs.plot_curves("held_out").axes
    scores = [held_out({"lr": 1.0, "seed": seed}) for seed in range(3)]
    last = [scores[0] / 2, *scores[1:]]
    assert axes.lines[0].get_xdata().tolist() == EVALS
    assert axes.lines[0].get_ydata() == pytest.approx([0, np.mean(scores) / 2, np.mean(last)])
    x, y = axes.collections[0].get_paths()[0].vertices.T
    assert (y[x == 20].min(), y[x == 20].max()) == pytest.approx(interval(last))


def test_plots_draw_on_given_axes_and_along_chosen_ones():
    runs, figure = made(RAGGED), Figure()
    left, right, third = figure.subplots(1, 3)
    assert runs.tuned().plot_curves("held_out", ax=left) is figure
    assert [x.get_label() for x in left.lines] == ["grpo, lr=1", "mine, lr=0.1, window=2"]
    runs.plot_grid(rows="window", columns="lr", ax=[right, third])
    expected = [[np.nan, 0.1, 1.0]] * 2, [[2.01, 2.1, np.nan], [4.01, 4.1, np.nan]]
    for axes, levels in zip((right, third), expected, strict=True):
        drawn = axes.images[0].get_array().filled(np.nan)
        np.testing.assert_allclose(drawn, 19.5 * (np.array(levels) + 0.05 / 3))
    panels = runs.plot_curves(lines=["method", "lr"]).axes
    assert [(x.get_title(), len(x.lines)) for x in panels] == [("window=2", 4), ("window=4", 4)]
    with pytest.raises(InputError, match="2 panels, and ax has 1"):
        runs.plot_curves(lines=["method", "lr"], ax=left)


def test_joined_sweeps_equal_one_sweep_of_them_all():
    parts = [
        made({"grpo": {}}, fixed={"lr": 1.0}),
        made({"grpo": {"lr": [0.1]}}, seeds=[0, 1]),
        made({"grpo": {"lr": [0.1]}, "mine": RAGGED["mine"]}, seeds=[1, 2]),
        made({"mine": {"lr": [0.01, 0.1]}}, seeds=[0], fixed={"window": 2}),
        made({"mine": {"lr": [0.01, 0.1]}}, seeds=[0], fixed={"window": 4}),
    ]
    joined, whole = Runs.join(parts).table(), made(RAGGED).table()
    whole = whole.sort_values(["method", "lr"], kind="stable", ignore_index=True)
    pd.testing.assert_frame_equal(joined, whole, check_dtype=False)


def test_unlike_lanes_are_never_joined_as_seeds():
    grid = {"grpo": {"lr": [0.1]}}
    first, longer = made(grid), made(grid, seeds=[3, 4], steps=40, task="words")
    with pytest.raises(InputError, match="differ in their steps, task"):
        Runs.join([first, longer])
    unlike = [{"model": x, "lora_rank": rank} for x, rank in (("small", 2), ("large", 4))]
    with pytest.raises(InputError, match="differ in their model"):
        Runs.join([made(grid, **x) for x in unlike])
    with pytest.raises(InputError, match="differ in their rewards' code"):
        Runs.join([made(grid, seeds=[i], reward_source=x) for i, x in enumerate("ab")])
    with pytest.raises(InputError, match=r"lr=0\.1,seed=0, with different results"):
        Runs.join([first, made(grid, edit=lambda arrays: arrays["reward"].fill(0))])
    apart = Runs.join({"short": first, "long": longer})
    assert apart.sel(sweep="short").summary()["mean"][0] == first.summary()["mean"][0]
    assert apart.sel(sweep="long").summary()["mean"][0] == longer.summary()["mean"][0]
    lines = apart.plot_curves("held_out").axes[0].lines
    steps = {line.get_label(): line.get_xdata().tolist() for line in lines}
    assert steps == {"short": [0, 10, 20], "long": [0, 20, 40]}


def test_a_summary_in_each_format_keeps_names_as_text():
    runs = made({r"=a|b_ \input{x} 5%": {}, "grpo": {"lr": [1e-6]}}, fixed={"window": 2})
    csv = pd.read_csv(io.StringIO(runs.format_summary(["reward", "held_out"], "csv")))
    assert csv["method"][0].startswith("'=")
    assert csv["held_out_low"].tolist() == pytest.approx(runs.summary("held_out")["low"].tolist())
    # The scores are 4.8, 4.81 and 4.84, and half their interval is 4.303 * 0.01202.
    assert runs.format_summary("held_out", "markdown").splitlines() == [
        r"| method                | lr    |      held_out | seeds |",
        r"|-----------------------|-------|--------------:|------:|",
        r"| =a\|b\_ \\input{x} 5% | -     | 4.817 ± 0.052 |     3 |",
        r"| grpo                  | 1e-06 | 4.817 ± 0.052 |     3 |",
    ]
    assert " ".join(runs.format_summary("held_out", "latex").split()) == (
        r"\begin{tabular}{llrr} \toprule method & lr & held\_out & seeds \\ \midrule "
        r"=a\textbar{}b\_ \textbackslash{}input\{x\} 5\% & -- & $4.817 \pm 0.052$ & $3$ \\ "
        r"grpo & 1e-06 & $4.817 \pm 0.052$ & $3$ \\ \bottomrule \end{tabular}"
    )


def test_the_summary_command_joins_folders_and_parts_of_them(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    made(RAGGED, out=tmp_path / "a")
    made({"rloo": {"lr": [0.5, 2.0]}}, out=tmp_path / "b")
    words = "summary a:window=4 b --best --out t.csv --figure f/curves.svg"
    assert main(words.split()) == 0
    table = pd.read_csv("t.csv")
    assert table["lr"].tolist() == [1, 0.01, 2]
    assert "mine, lr=0.01, window=4" in (tmp_path / "f/curves.svg").read_text()
    for words, message in {
        "a --out t.xls": "Give --format",
        "a --metrics score": "no metric score",
        "a --figure f.png --lines eps": "no axis eps",
        "a:lr=7": "lr has",
        "c": "does not hold a finished sweep",
    }.items():
        assert main(["summary", *words.split()]) == 2
        assert message in capsys.readouterr().err
    assert compare("a:method=grpo,lr=0.1", "b:method=rloo,lr=2").difference == pytest.approx(1.9)
    assert compare("a:lr=0.1,window=2", "a:lr=0.1,window=4", "reward").difference == pytest.approx(
        39
    )


def test_the_printed_tables_mark_an_axis_that_a_method_lacks(capsys):
    print_tables(made(RAGGED))
    lines = capsys.readouterr().out.splitlines()
    assert lines[2].split()[:4] == ["grpo", "0.1", "-", f"{19.5 * (0.1 + 0.05 / 3):.4g}"]
    assert lines[8].startswith("Held-out reward")


def test_a_saved_sweep_loads_again_and_its_page_opens_every_lane(tmp_path):
    runs = made({MARKUP: RAGGED["grpo"], "mine": RAGGED["mine"]}, task=MARKUP, out=tmp_path / "a")
    sweep_files.save(runs, folder := tmp_path / "a")
    assert Runs.load(folder).metrics.identical(runs.metrics)
    assert (folder / "best.txt").read_text() == f"{name_of(runs.best())}\n"
    assert Runs.load(f"{folder}:best").best() == runs.best()
    assert (folder / "held_out.png").read_bytes().startswith(b"\x89PNG")

    page = Page(folder)
    assert page.source == (folder / "report.html").read_text("utf-8")
    assert not {"script", "img"} & {tag for tag, _ in page.tags}
    assert MARKUP in page.text
    panels = {f"#{x['id']}" for tag, x in page.tags if tag == "section" and "id" in x}
    assert len(panels) == 18
    assert panels <= {x["href"] for tag, x in page.tags if tag == "a"}
    heights = [line[-1, 1] for line in page.charts["held-out reward"]]
    means = runs.summary("held_out")["mean"]
    assert np.corrcoef(heights, means)[0, 1] == pytest.approx(-1, abs=1e-4)


def test_after_decide_the_page_ranks_by_its_metric_and_gives_its_verdict(tmp_path):
    def noisy(arrays):
        arrays["reward"] += np.random.default_rng(0).normal(size=(16, 1))

    axes = {"grpo": {"lr": [2.0]}, "mine": {"lr": [3.0]}}
    rule = {"methods": 2, "metric": "reward", "margin": None}
    runs = made(axes, range(8), edit=noisy, rule=rule, out=tmp_path / "a")
    assert (runs.best()["method"], runs.best("held_out")["method"]) == ("mine", "grpo")
    verdict = compare(runs.sel(method="grpo"), runs.sel(method="mine"))
    assert "B is higher" in str(verdict)
    assert " ".join(str(verdict).splitlines()[:4]) in Page(tmp_path / "a").text
