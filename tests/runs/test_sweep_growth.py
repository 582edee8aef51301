"""A sweep grows by seeds, values and methods, and trains only what is new."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import stored
import tiny
from tiny import FirstToken, assert_close

from jaxrl_llm import InputError, Method, Runs, losses, sweep, tasks, train
from jaxrl_llm.storage.checkpoints import Checkpoints
from jaxrl_llm.storage.formats import read_lines
from jaxrl_llm.storage.paths import at
from jaxrl_llm.sweeps.lanes import LaneCompiler

TASK = FirstToken(size=8)
GRID = {"lr": [0.1, 0.2], "dcpo": {"eps_high": [0.1, 0.3]}}


def go(methods="rloo", steps=4, **options):
    return sweep(methods, tiny.table(), TASK, steps=steps, **{"progress": False} | options)


def assert_same(runs, whole):
    assert runs.axes == whole.axes
    for name in ("reward", "grad_norm", "loss"):
        np.testing.assert_array_equal(runs.metrics[name], whole.metrics[name])
    for method, own in (("rloo", {}), ("dcpo", {"eps_high": 0.3})):
        for lr, seed in ((0.1, 0), (0.2, 2)):
            each = (x.policy(method=method, lr=lr, seed=seed, **own) for x in (runs, whole))
            assert_close(*(x.params for x in each), 0)


@pytest.fixture(scope="module")
def whole():
    return go(["rloo", "dcpo"], grid=GRID, seeds=3)


@pytest.fixture
def loaded(on_host):
    """The lanes that have been given to a program."""
    seen, load = [], LaneCompiler.load

    def noting(self, lanes):
        seen.extend({repr(lane.place): lane.place for lane in lanes}.values())
        load(self, lanes)

    on_host(LaneCompiler, "load", noting)
    return seen


def test_a_sweep_grown_through_a_kill_in_a_bucket_is_the_whole_one(whole, bucket, loaded, on_host):
    first = go(grid={"lr": [0.1]}, seeds=2, out=bucket)
    options, save = {"grid": GRID, "seeds": 3, "out": bucket}, Checkpoints.save

    def dying(self, step, *args, **more):
        if step == 4:
            pytest.fail("Killed")
        save(self, step, *args, **more)

    on_host(Checkpoints, "save", dying)
    with pytest.raises(pytest.fail.Exception):
        go(["rloo", "dcpo"], checkpoint_every=2, **options)
    on_host(Checkpoints, "save", save)
    loaded.clear()
    grown = go(["rloo", "dcpo"], **options)
    assert len(loaded) == 6 + 12 - 2
    assert {"method": "rloo", "lr": 0.1, "seed": 0} not in loaded
    assert_same(grown, whole)
    kept = Runs.load(bucket).sel(method="rloo", lr=0.1, seed=[0, 1]).metrics["step_seconds"]
    assert np.array_equal(np.squeeze(kept), np.squeeze(first.metrics["step_seconds"]))


def test_an_unchanged_fork_of_a_lane_is_not_said_to_differ(tmp_path, capsys):
    def scaled(scale=1.0):
        return Method(lambda rewards: scale * rewards, losses.clipped(), lr=0.1)

    go(scaled, steps=1, grid={"scale": [1.0, 2.0]}, out=tmp_path)
    options = {"steps": 2, "fork": f"{tmp_path}:scale=1", "mesh": tiny.ONE}
    train(scaled, tiny.table(), TASK, **options)
    assert "differs" not in capsys.readouterr().err
    train(scaled, tiny.table(), TASK, scale=2.0, **options)
    assert "scale was 1.0 and is now 2.0" in capsys.readouterr().err


def test_a_setting_becomes_an_axis_and_no_stored_lane_can_be_dropped(tmp_path, loaded):
    go(steps=2, lr=0.1, out=tmp_path)
    runs = go(grid={"lr": [0.2, 0.1]}, out=tmp_path)
    assert loaded == [{"seed": 0}, {"lr": 0.1, "seed": 0}, {"lr": 0.2, "seed": 0}]
    alone = train("rloo", tiny.table(), TASK, steps=4, lr=0.1, progress=False, mesh=tiny.ONE)
    assert_close(runs.policy(lr=0.1).params, alone.policy.params)
    lines = read_lines(at(f"{tmp_path}:lr=1e-1") / "metrics.jsonl")
    assert_close(np.array([x["grad_norm"] for x in lines]), alone.metrics["grad_norm"])

    before = (tmp_path / "lanes/index.json").read_text()
    for options, message in [
        ({"grid": {"lr": [0.2, 0.3]}}, "the lane lr=0.1,seed=0 of rloo is now left out"),
        ({"lr": 0.1}, "lr was 0.2 and is now 0.1"),
        ({"grid": {"lr": [0.2, 0.1]}, "group": 4}, "group was 8 and is now 4"),
    ]:
        with pytest.raises(InputError, match=message):
            go(out=tmp_path, **options)
    assert (tmp_path / "lanes/index.json").read_text() == before


def test_new_lanes_are_refused_once_the_reward_is_edited(model_folder, tmp_path, monkeypatch):
    def short(completions):
        return [len(x) for x in completions]

    def text(reward, seeds):
        reward.__name__, task = "same", tasks.TextTask([{"prompt": "A"}], [reward])
        policy = stored.policies.language_model(model_folder, max_new_tokens=2)
        return sweep("rloo", policy, task, steps=1, seeds=seeds, out=tmp_path, **stored.QUIET)

    text(short, 1)
    with pytest.raises(InputError, match="new lanes could not be compared"):
        text(lambda completions: [-len(x) for x in completions], 2)


def test_a_sweep_of_format_1_grows_and_its_lanes_become_runs(tmp_path, monkeypatch, loaded):
    monkeypatch.chdir(shutil.copytree(Path(__file__).parents[1] / "format_1", tmp_path / "copy"))
    wanted = json.loads(Path("expected.json").read_text())["sweep"]
    with pytest.raises(InputError, match="Repeat its command once"):
        read_lines(at("sweep:eps_high=0.3,seed=0") / "metrics.jsonl")
    small, grid = tasks.questions(4, held_out=0), {"eps_high": [0.2, 0.3, 0.1]}
    options = stored.QUIET | {"steps": 2, "grid": grid, "seeds": 2, "out": "sweep"}
    with pytest.raises(InputError, match=r"lr was 0\.01 and is now 0\.02"):
        sweep("grpo", small.policy(), small, **options | {"lr": 0.02})
    runs = sweep("grpo", small.policy(), small, **options)
    assert runs.metrics["reward"].sel(eps_high=[0.1, 0.3]).values.tolist() == wanted
    lane = {"eps_high": 0.3, "progress": False, "lr": 0.01, "prompts": 2, "mesh": tiny.ONE}
    fork = train("grpo", small.policy(), small, steps=3, fork="sweep:eps_high=0.3,seed=1", **lane)
    longer = sweep("grpo", small.policy(), small, **options | {"steps": 3})
    assert fork.metrics["reward"][:2].tolist() == wanted[1][1]
    assert_close(fork.policy.params, longer.policy(eps_high=0.3, seed=1).params)
