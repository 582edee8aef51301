"""Callbacks, early stopping, the checkpoints that are kept, and the report during a run."""

import json

import jax.numpy as jnp
import pytest
import tiny
from tiny import ONE, FirstToken, assert_close, untimed

from jaxrl_llm import InputError, compare, policies, tasks, train


def run(**options):
    defaults = {"steps": 40, "lr": 0.1, "mesh": ONE, "progress": False}
    return train("rloo", tiny.table(), FirstToken(size=8), **defaults | options)


def kept(out):
    return sorted(int(x.name) for x in (out / "checkpoints").iterdir())


def test_a_callback_sees_each_step_and_changes_nothing():
    seen = []

    def watch(step, metrics, policy):
        seen.append((step, metrics["reward"], policy))
        return len(seen)  # which is not True

    watched, plain = run(steps=5, callbacks=[watch]), run(steps=5)
    assert_close(untimed(watched.metrics), untimed(plain.metrics), 0)
    assert [x[:2] for x in seen] == list(enumerate(plain.metrics["reward"], 1))
    assert_close(seen[2][2].params, run(steps=3).policy.params, 0)


def test_a_run_that_stops_early_is_saved_finished_and_can_go_on(tmp_path):
    whole, good = run(), [lambda step, metrics: jnp.array(metrics["reward"] > 0.6)]
    first = 1 + (whole.metrics["reward"] > 0.6).argmax()
    for _ in range(2):  # the same command again trains no further
        assert len(run(out=tmp_path / "a", callbacks=good).metrics["step"]) == first < 40
    assert kept(tmp_path / "a")[-1] == first
    run(out=tmp_path / "b", callbacks=good, seed=1)
    assert compare([tmp_path / "a", tmp_path / "b"], [tmp_path / "a", tmp_path / "b"]).a > 0.5
    assert_close(run(out=tmp_path / "a").policy.params, whole.policy.params, 0)


def test_a_callback_that_raises_loses_no_step(tmp_path):
    with pytest.raises(ZeroDivisionError):
        run(out=tmp_path, callbacks=[lambda step, metrics: 1 / (3 - step)])
    assert kept(tmp_path) == [3]


def test_the_report_is_there_during_a_run_and_reloads_only_then(tmp_path):
    pages = []
    run(
        steps=2,
        out=tmp_path,
        callbacks=[lambda *_: pages.append((tmp_path / "report.html").read_text())],
    )
    assert "reward" in pages[0]
    assert 'http-equiv="refresh"' in pages[0]
    assert 'http-equiv="refresh"' not in (tmp_path / "report.html").read_text()


def test_the_best_checkpoint_is_kept_and_patience_ends_the_run(model_folder, tmp_path):
    policy, scores = (
        policies.language_model(model_folder, max_new_tokens=2),
        [1, 2, 9, 3, 9, 4, 5, 99],
    )

    def scripted(prompts, completion_ids):
        if prompts[0] != "held out":
            return [ids[0] for ids in completion_ids]
        log = tmp_path / "held_out.jsonl"
        return [scores[len(log.read_text().splitlines())]] * len(prompts)

    def go(steps, **options):
        task = tasks.TextTask([{"prompt": "A"}], [scripted], held_out=[{"prompt": "held out"}])
        options |= {"prompts": 1, "group": 2, "lr": 0.01, "mesh": ONE, "progress": False}
        return train("rloo", policy, task, steps=steps, out=tmp_path, eval_every=1, **options)

    seen = {}
    go(4, keep_best=True, callbacks=[lambda step, x: seen.update({step: x["held_out/reward"]})])
    assert (seen, kept(tmp_path)) == ({1: 2, 2: 9, 3: 3, 4: 9}, [2, 4])
    for _ in range(2):  # keep_best holds without being repeated
        stopped = go(7, patience=4, checkpoint_every=1)
        assert (stopped.metrics["step"][-1], kept(tmp_path)) == (6, [2, 5, 6])
    assert json.loads((tmp_path / "config.json").read_text())["settings"]["stopped_at"] == 6


def test_more_checkpoints_can_be_kept(tmp_path):
    run(steps=5, checkpoint_every=1, keep_checkpoints=4, out=tmp_path)
    assert kept(tmp_path) == [2, 3, 4, 5]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"callbacks": print}, "must be a list of functions"),
        ({"callbacks": [lambda metrics: None]}, r"must take \(step, metrics\)"),
        ({"keep_best": True}, "need eval_every"),
        ({"patience": 0}, "patience must be a whole number"),
    ],
)
def test_bad_options_are_explained(options, message):
    with pytest.raises(InputError, match=message):
        run(**options)
