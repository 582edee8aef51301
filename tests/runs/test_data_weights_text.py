"""Runs, sweeps and commands on several sources of data."""

import json
from pathlib import Path

import numpy as np
import pytest
from tiny import ONE, assert_close
from written import lines

from jaxrl_llm import InputError, methods, policies, sweep, tasks, train
from jaxrl_llm.cli import main
from jaxrl_llm.storage.formats import read_lines, read_settings

OPTIONS = {"lr": 0.02, "mesh": ONE, "progress": False}
REWARD = "def marked(completion_ids, mark):\n    return mark\n"


def rows_of(source, count, mark, start=0):
    return [
        {"prompt": f"{source} {i}?", "mark": mark, "_data_source": source}
        for i in range(start, start + count)
    ]


@pytest.fixture(scope="module")
def policy(model_folder):
    return policies.language_model(model_folder, max_new_tokens=4)


def task_of(seen, weights):
    def marked(completion_ids, mark):
        """The first source's groups are tied at 10, and the second's vary from 0 to 1."""
        rewards = [m or np.mean(ids) / 272 for ids, m in zip(completion_ids, mark, strict=True)]
        seen.append(np.array([mark, rewards, [*map(len, completion_ids)]]))
        return rewards

    held_out = rows_of("a", 2, 10, start=50) + rows_of("b", 3, 0, start=50)
    rows = rows_of("a", 3, 10) + rows_of("b", 9, 0)
    return tasks.TextTask(rows, [marked], held_out=held_out, data_weights=weights)


def test_each_source_has_the_metrics_of_all_that_was_drawn_from_it(policy):
    seen, by_step, called = [], [], []

    def callback(step, metrics):
        by_step.append(np.concatenate([x for x in seen if x.shape[1] != 5], 1))
        called.append(metrics)
        seen.clear()

    method = methods.dapo(sampling_rounds=3, minibatches=1, prompts=2)
    run = train(method, policy, task_of(seen, [1, 6]), steps=7, callbacks=[callback], **OPTIONS)
    assert {*run.metrics["sampling_rounds"]} == {1, 2}
    for step, (marks, rewards, lengths) in enumerate(by_step):
        for source, own in (("a", marks > 0), ("b", marks == 0)):
            means = [x[own].mean() if own.any() else np.nan for x in (rewards, lengths)]
            found = [
                run.metrics[f"source/{source}/{x}"][step] for x in ("reward", "length", "share")
            ]
            assert found == pytest.approx([*means, own.mean()], nan_ok=True)
    last = run.held_out[-1]
    assert [last[f"source/a/{x}"] for x in ("reward", "problems")] == [10, 2]
    assert last["reward"] == pytest.approx((2 * 10 + 3 * last["source/b/reward"]) / 5)
    low, high = last["intervals"]["source/b/reward"]
    assert low < called[-1]["held_out/source/b/reward"] == last["source/b/reward"] < high


def test_a_run_that_samples_ahead_resumes_exactly_and_only_with_its_weights(policy, tmp_path):
    def run(weights, steps, out=None):
        method = methods.dr_grpo(lag=1, carry=1)
        return train(method, policy, task_of([], weights), steps=steps, out=out, **OPTIONS)

    whole, _ = run([3, 1], 4), run([3, 1], 2, tmp_path)
    for other in ([1, 1], None):
        with pytest.raises(InputError, match=r"data_weights was \[0.75, 0.25\]"):
            run(other, 4, tmp_path)
    resumed = run({"b": 0.1, "a": 0.3}, 4, tmp_path)
    assert_close(resumed.policy.params, whole.policy.params, 0)
    assert resumed.metrics["source/a/share"].tolist() == [0.75] * 4


def test_offline_lanes_have_each_sources_fit(policy):
    """One source's reply is learnt, and the other, with a weight of 0, is only scored."""
    rows = [
        row | {"completion": "xx" if row["_data_source"] == "a" else "7"}
        for row in rows_of("a", 6, 0) + rows_of("b", 6, 0)
    ]
    task = tasks.TextTask(rows[2:-2], held_out=rows[:2] + rows[-2:], data_weights=[1, 0])
    runs = sweep(methods.sft, policy, task, grid={"lr": [0.02]}, seeds=2, steps=12, progress=False)
    found = {name: x.values for name, x in runs.metrics.items()}
    np.testing.assert_allclose(found["source/a/likelihood"], found["likelihood"], 1e-6)
    np.testing.assert_array_equal(found["source/a/reward"], found["source/a/likelihood"])
    assert np.isnan(found["source/b/reward"]).all()
    assert not found["source/b/share"].any()
    a, b = (runs.final(f"held_out/source/{name}/reward").values for name in "ab")
    assert (a > 5 * b).all()
    np.testing.assert_allclose((a + b) / 2, found["held_out"], 1e-5)


def test_the_command_mixes_repeats_and_evaluates(model_folder, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    Path("my.py").write_text(REWARD)
    for name, mark in (("x", 1), ("y", 0)):
        Path(name).mkdir()
        rows = [{"prompt": f"{name} {i}?", "mark": mark} for i in range(8)]
        Path(name, "train.jsonl").write_text(lines(rows))
    Path("my.toml").write_text(
        f"model = '{model_folder}'\ndata = ['x/train.jsonl', 'y/train.jsonl']\nheld_out = 4\n"
        "data_weights = [3, 1]\nreward = 'my.py:marked'\nmax_new_tokens = 4\nmesh = 'data=1'"
    )

    def command(words, status=0):
        assert main(words.split()) == status
        return "".join(capsys.readouterr())

    assert "a number for each --data" in command("train --config my.toml --data-weights 3:1", 2)
    assert "takes one number" in command("train --config my.toml --held-out 1 --held-out 2", 2)
    said = command("train dr-grpo --config my.toml --steps 1 --out run")
    assert "x_train: 1.000 (2 problems, 95% interval" in said
    command("train --config run --steps 2 --out run")
    assert read_settings(Path("run"))["data_weights"] == [0.75, 0.25]
    assert [x["source/y_train/share"] for x in read_lines(Path("run/metrics.jsonl"))] == [0.25] * 2
    assert "source/y_train/greedy" in command("eval --model run --mesh data=1 --out scored")
    scores = json.loads(Path("scored/eval.json").read_text())["scores"]
    assert [x["mean"] for x in scores.values()] == [0.5, 1, 0]
