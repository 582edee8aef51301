"""A sweep's lane has all that a run has, and is taken wherever a run or a model is."""

import json
import re
import shutil

import numpy as np
import pytest
import tiny
from tiny import ONE, FirstToken, assert_close

from jaxrl_llm import InputError, Runs, compare, policies, sweep, train
from jaxrl_llm.cli import main
from jaxrl_llm.storage import token_files
from jaxrl_llm.storage.formats import differing, read_lines, read_settings, saved_steps
from jaxrl_llm.storage.paths import at

REWARD = "def odd(completions):\n    return [sum(map(ord, x)) % 7 / 6 for x in completions]\n"
LANE = "lora_rank=4,temperature=0.7,seed=1"


def command(line):
    assert main(line.split()) == 0


def logged(folder, name):
    return [line[name] for line in read_lines(folder / "metrics.jsonl")]


@pytest.fixture(scope="module")
def work(model_folder, tmp_path_factory):
    """A sweep over LoRA's rank and the temperature, and a run of one of its lanes."""
    folder = tmp_path_factory.mktemp("lanes")
    (folder / "odd.py").write_text(REWARD)
    (folder / "rows.jsonl").write_text("\n".join(json.dumps({"prompt": x}) for x in "ABCDEFGH"))
    flags = (
        f"rloo --model {model_folder} --data {folder}/rows.jsonl --held-out 4 --lr 0.05 --steps 4 "
        f"--reward {folder}/odd.py:odd --prompts 2 --group 4 --max-new-tokens 4 --dtype float32 "
        "--eval-every 1 --keep-best --keep-checkpoints 1"
    )
    axes = "--grid lora_rank=2,4 temperature=0.7,1.3 --seeds 2 --track tensorboard"
    command(f"sweep {flags} {axes} --out {folder}/sweep")
    own = "--lora-rank 4 --temperature 0.7 --seed 1 --mesh data=1"
    command(f"train {flags} {own} --out {folder}/run")
    return folder


def test_a_lane_has_the_logs_and_the_settings_of_its_run(work):
    lane, run = at(f"{work}/sweep:{LANE}"), work / "run"
    chosen = {"mesh", "micro_batch", "checkpoint_every"}
    assert differing(read_settings(lane), read_settings(run)).keys() <= chosen
    assert read_lines(lane / "samples.jsonl") == read_lines(run / "samples.jsonl")
    own, its = (read_lines(x / "held_out.jsonl") for x in (lane, run))
    assert [x["step"] for x in own] == [0, 1, 2, 3, 4]
    assert own == its
    for name in ("reward", "grad_norm"):
        assert_close(logged(lane, name), logged(run, name), 1e-4)
    assert_close(*(token_files.read(x, 3).advantages for x in (lane, run)))
    curve = Runs.load(work / "sweep").metrics["held_out/reward"]
    wanted = np.array([x["reward"] for x in its])
    assert_close(curve.sel(lora_rank=4, temperature=0.7, seed=1).values, wanted)
    assert len([*(work / "sweep").glob("lanes/*/*/tensorboard/*/events*")]) == 8
    assert (lane / "report.html").is_file()


def test_the_sweeps_page_opens_each_lanes_own_and_compare_reads_lanes_as_runs(work, tmp_path):
    command(f"report {work}/sweep --out {tmp_path}/elsewhere.html")
    for page in (work / "sweep/report.html", tmp_path / "elsewhere.html"):
        links = set(re.findall(r'href="([^"#]+)"', page.read_text("utf-8")))
        assert len(links) == 8
        assert all("Completions" in (page.parent / x).read_text("utf-8") for x in links)
    one = compare(f"{work}/sweep:{LANE}", work / "run")
    assert (one.difference, one.design, one.settings) == (0, "4 problems, paired", {})
    a, b = (f"{work}/sweep:lora_rank={rank},temperature=0.7" for rank in (2, 4))
    seeds = compare(a, b)
    assert seeds.design == "4 problems, paired; 2 seeds, paired"
    assert seeds.difference == pytest.approx(compare(a, b, "held_out").difference, abs=1e-6)


@pytest.mark.parametrize("part", ["", "/best"])
def test_a_lane_loads_as_a_model(work, part):
    lane, run = (policies.language_model(f"{work}/{x}{part}") for x in (f"sweep:{LANE}", "run"))
    assert_close(lane.params, run.params, 1e-4)


def test_the_commands_take_a_lane(work, tmp_path, capsys):
    lane = f"{work}/sweep:{LANE}"
    command(f"eval --model {lane} --out {tmp_path}/eval")
    last = read_lines(work / "run/held_out.jsonl")[-1]
    found = json.loads((tmp_path / "eval/eval.json").read_text())["scores"]["greedy"]["mean"]
    assert found == pytest.approx(last["reward"])
    command(f"report {lane} {work}/run --out {tmp_path}/both.html")
    command(f"export {work}/sweep:best {tmp_path}/exported")
    assert (tmp_path / "exported/config.json").is_file()
    for name, message in [
        ("sweep:seed=1", "is 4 lanes. Name one"),
        ("sweep:seed=5", "has no lane seed=5"),
        ("sweep", "is a sweep. Name one of its lanes"),
    ]:
        assert main(["export", f"{work}/{name}", f"{tmp_path}/other"]) == 2
        assert message in capsys.readouterr().err
    assert main(["train", "--task", "bandit", "--out", lane]) == 2
    assert "can only be read" in capsys.readouterr().err


def test_a_fork_of_a_lane_goes_on_as_the_run_does(work, tmp_path):
    copy = shutil.copytree(work / "sweep", tmp_path / "sweep")
    command(f"sweep --fork {copy}:{LANE} --steps 5 --seeds 2 --out {tmp_path}/lanes")
    shutil.rmtree(copy)
    command(f"train --fork {work}/run --steps 5 --out {tmp_path}/run")
    lane, run = at(f"{tmp_path}/lanes:seed=1"), tmp_path / "run"
    assert_close(logged(lane, "grad_norm"), logged(run, "grad_norm"), 1e-4)
    assert read_lines(lane / "held_out.jsonl") == read_lines(run / "held_out.jsonl")


def test_a_callback_stops_one_lane_and_the_others_go_on(tmp_path):
    task, seen = FirstToken(size=8), []

    def stop(step, metrics, lane, policy):
        seen.append((step, lane["lr"], metrics["grad_norm"], policy))
        return lane["lr"] == 0.2 and step == 2

    def go(steps, **options):
        grid = {"lr": [0.1, 0.2]}
        quiet = {"progress": False, "keep_checkpoints": 1, "checkpoint_every": 1, "out": tmp_path}
        return sweep("rloo", tiny.table(), task, steps=steps, grid=grid, **quiet, **options)

    go(4, callbacks=[stop])
    assert [x[:2] for x in seen] == [(1, 0.1), (1, 0.2), (2, 0.1), (2, 0.2), (3, 0.1), (4, 0.1)]
    runs = go(5)
    alone = train("rloo", tiny.table(), task, steps=2, lr=0.2, progress=False, mesh=ONE)
    assert_close(runs.policy(lr=0.2).params, alone.policy.params)
    assert_close(seen[3][3].params, alone.policy.params)
    assert seen[3][2] == pytest.approx(alone.metrics["grad_norm"][-1], rel=1e-5)
    assert np.isnan(runs.metrics["reward"].values[:, 0]).sum(1).tolist() == [0, 3]
    assert not runs.diverged.any()
    stopped = at(f"{tmp_path}:lr=0.2")
    assert saved_steps(stopped / "checkpoints") == [2]
    assert read_settings(stopped)["stopped_at"] == len(read_lines(stopped / "metrics.jsonl")) == 2


def test_a_damaged_lane_is_not_read(tmp_path):
    task, options = FirstToken(size=8), {"lr": 0.1, "progress": False}
    sweep("rloo", tiny.table(), task, steps=1, seeds=2, out=tmp_path, **options)
    file = tmp_path / "lanes/1/checkpoints/1/_CHECKPOINT_METADATA"
    about = json.loads(file.read_text())
    about["custom_metadata"]["lane_checksums"]["['params']"][1] += 1
    file.write_text(json.dumps(about))
    with pytest.raises(InputError, match="is damaged"):
        train("rloo", tiny.table(), task, steps=2, fork=f"{tmp_path}:seed=1", mesh=ONE, **options)
