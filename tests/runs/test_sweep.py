from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import pytest
import tiny
from scipy import stats
from tiny import ONE, FirstToken, assert_close, untimed

from jaxrl_llm import InputError, Method, Runs, advantages, losses, methods, sweep, tasks, train
from jaxrl_llm.method import COUNTS
from jaxrl_llm.recipes import settings_of
from jaxrl_llm.run.dry_run import probe
from jaxrl_llm.sweeps import memory

TASK = FirstToken(size=8, hopeless=2)
GRID = {"eps_high": [0.1, 0.2, 0.4], "lr": [0.03, 0.3]}


def run(method, **options):
    return sweep(method, tiny.table(), TASK, **{"steps": 11, "progress": False} | options)


def assert_lane_is_the_run_alone(runs, method, place, **settings):
    alone = train(
        method, tiny.table(), TASK, steps=11, mesh=ONE, progress=False, **settings, **place
    )
    lane = runs.metrics.sel(place)
    for name, values in untimed(alone.metrics).items():
        assert_close(lane[f"logged/{name}" if name in place else name].values, values, 1e-4)
    assert_close(runs.policy(**place).params, alone.policy.params, 1e-4)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("sweep")


@pytest.fixture(scope="module")
def runs(folder):
    return run(methods.dcpo, grid=GRID, seeds=3, epochs=4, out=folder)


def test_a_lane_is_that_run_alone(runs):
    assert runs.metrics["reward"].dims == ("eps_high", "lr", "seed", "step")
    assert len(np.unique(runs.final("entropy").sel(lr=0.3))) == 9
    for place in (
        {"eps_high": 0.1, "lr": 0.3, "seed": 2},
        {"eps_high": 0.4, "lr": 0.03, "seed": 1},
    ):
        assert_lane_is_the_run_alone(runs, methods.dcpo, place, epochs=4)


def test_lanes_that_do_not_fit_run_in_chunks_with_the_same_results(runs, capsys, monkeypatch):
    monkeypatch.setattr(memory, "lane_bytes", lambda *_: 4e8)
    chunked = run(methods.dcpo, grid=GRID, seeds=3, epochs=4, memory_gb=1, progress=True)
    said, devices = capsys.readouterr().err, jax.local_device_count()
    assert said.count(f"Training {2 * devices} lanes at once") == 18 // (2 * devices)
    assert said.count("lanes at once") == -(-18 // (2 * devices))
    assert said.count("Compiling") == 1
    assert_close(chunked.metrics["entropy"].values, runs.metrics["entropy"].values, 1e-4)


def test_the_memory_estimate_covers_what_the_compiler_allocates(monkeypatch):
    policy, estimates, programs = tiny.language_model(max_new_tokens=32), [], []
    estimate, compile_it = memory.lane_bytes, jax.stages.Lowered.compile
    monkeypatch.setattr(memory, "lane_bytes", lambda *a: estimates.append(estimate(*a)) or 1)
    monkeypatch.setattr(
        jax.stages.Lowered, "compile", lambda *x: programs.append(compile_it(*x)) or programs[-1]
    )
    seeds = 4 * jax.local_device_count()
    sweep(methods.rloo, policy, TASK, steps=1, grid={"lr": [0.1]}, seeds=seeds, progress=False)
    used = programs[-1].memory_analysis()
    per_lane = (used.temp_size_in_bytes + used.argument_size_in_bytes) / 4
    assert per_lane <= estimates[0] <= 4 * per_lane


def test_methods_and_group_sizes_share_one_call():
    runs = run([methods.dapo, "remax"], grid={"group": [2, 4]}, seeds=[5, 7], lr=0.1)
    assert runs.axes == {"method": ["dapo", "remax"], "group": [2, 4], "seed": [5, 7]}
    assert runs.sel(method="remax").metrics["shortfall"].isnull().all()
    rounds = runs.sel(method="dapo", group=4).metrics["sampling_rounds"]
    assert not np.array_equal(*rounds.values)
    place = {"group": 4, "seed": 7}
    assert_lane_is_the_run_alone(runs.sel(method="dapo"), methods.dapo, place, lr=0.1)


def test_a_diverging_lane_is_marked_and_leaves_the_others_untouched(tmp_path):
    def fragile(root=1.0):
        return Method(advantages.grpo, jnp.sqrt(root) * losses.clipped(), lr=0.1)

    runs = run({"=fragile": fragile, "same": fragile}, grid={"root": [1, -1, 4]}, out=tmp_path)
    assert runs.diverged.values[..., 0].tolist() == [[False, True, False]] * 2
    assert_lane_is_the_run_alone(runs.sel(method="same"), fragile, {"root": 4, "seed": 0})
    table = pd.read_csv(tmp_path / "results.csv")
    assert table["diverged"].sum() == runs.summary()["diverged"].sum() == 2
    assert table["method"][0] == "'=fragile"


@pytest.mark.parametrize("name", methods.__all__)
def test_every_number_of_a_method_can_be_traced(name):
    recipe = getattr(methods, name)
    default = recipe()
    values = {key: getattr(default, key, None) for key in settings_of(recipe)}
    counts = {*COUNTS, "privileged", "max_window", "optimizer", "weights", "curriculum"}
    counts |= {"aggregation", "collect", "teacher_sees", "divergence"}  # names and a function
    counts |= {"keep_cache"}  # a switch that is None by default
    numbers = [
        key
        for key, value in (values | default.hyperparameters).items()
        if key not in counts and not isinstance(value, bool | str)
    ]

    def trace(x):
        return probe(recipe(**dict.fromkeys(numbers, x)), 2)[-1]  # the optimiser's change

    assert jax.eval_shape(jax.vmap(trace), jnp.ones(3)).shape == (3,)


def test_the_table_the_summary_and_the_folder_agree_with_the_metrics(runs, folder):
    last = runs.metrics["reward"].sel(eps_high=0.2, lr=0.3).values[:, -1]
    table = pd.read_csv(folder / "results.csv")
    assert len(table) == 18
    assert_close(table.query("eps_high == 0.2 and lr == 0.3")["reward"].values, last)
    row = runs.summary().query("eps_high == 0.2 and lr == 0.3").iloc[0]
    assert_close((row["low"], row["high"]), stats.t.interval(0.95, 2, last.mean(), stats.sem(last)))
    assert Runs.load(folder).metrics.identical(runs.metrics)


def test_plots_show_the_means_and_intervals(runs):
    part, summary = runs.sel(lr=0.3), runs.summary()
    (axes,) = part.plot_curves().axes
    assert_close(axes.lines[1].get_ydata(), part.metrics["reward"].values[1].mean(0))
    assert len(axes.collections) == 3
    axes = runs.plot_grid().axes[0]
    assert_close(np.ravel(axes.images[0].get_array()), summary["mean"].values)
    assert f"±{summary['high'][0] - summary['mean'][0]:.2g}" in axes.texts[0].get_text()
    one = runs.sel(lr=0.3, eps_high=0.1, seed=0)
    assert len(one.plot_curves().axes[0].lines) == len(one.plot_grid().axes[0].texts) == 1


def test_reward_weights_are_lanes_and_a_setting_goes_to_the_methods_that_have_it(capsys):
    task, grid = tasks.bandit(5), {"weights": [[0, 0, 1], [0, 0, -1]]}
    rivals = [partial(methods.mo_grpo, lr=0.03), partial(methods.gdpo, lr=0.02)]
    runs = sweep(rivals, task.policy(), task, steps=23, grid=grid, divide_by_sqrt_k=False)
    assert capsys.readouterr().err.count("Compiling") == 2
    assert_close(runs.final("lr").values[:, 0, 0], np.array([0.03, 0.02]))
    wanted, shunned = (
        runs.sel(weights=x).final("monitor/expected_reward") for x in grid["weights"]
    )
    assert np.all(wanted.values > shunned.values + 1)


def test_values_that_are_not_numbers_can_be_told_apart_and_selected():
    rates = [optax.constant_schedule(0.1), optax.constant_schedule(0.2)]
    runs = run(methods.rloo, grid={"lr": rates, "max_grad_norm": [None]}, steps=1)
    chosen = runs.sel(max_grad_norm=None, lr=runs.axes["lr"][1])
    assert_close(chosen.final("logged/lr").values, 0.2)


def test_a_method_that_branches_on_a_swept_number_is_explained():
    def branching(bonus=0.0):
        return Method(advantages.grpo if bonus > 0 else advantages.rloo, losses.clipped())

    with pytest.raises(InputError, match="when bonus is a JAX tracer"):
        run(branching, grid={"bonus": [0, 1]})


def test_finished_lanes_are_saved_when_a_later_one_stops_the_sweep(tmp_path):
    task = FirstToken(size=8, scale=2.0)
    with pytest.raises(InputError, match="outside the range"):
        sweep(["rloo", "bnpo"], tiny.table(), task, steps=1, out=tmp_path)
    table = Runs.load(tmp_path).table()
    assert table["reward"].notna().tolist() == [True, False]
    assert not table["diverged"].any()


def test_wrong_names_in_results_are_explained(runs):
    with pytest.raises(InputError, match=r"lr has \[0.03, 0.3\]"):
        runs.sel(lr=0.1)
    with pytest.raises(InputError, match="give a value of eps_high, seed"):
        runs.policy(lr=0.3)
    with pytest.raises(InputError, match="no metric score"):
        runs.summary("score")
