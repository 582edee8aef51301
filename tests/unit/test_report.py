"""The report's page, its warnings, and the trackers."""

import json
import re
import sys
from pathlib import Path

import jax
import numpy as np
import pytest
import tyro
from reports import MARKUP, Page, make
from tiny import ONE

from jaxrl_llm import InputError, advantages, diagnostics, report, tasks, train
from jaxrl_llm.cli.report import Report
from jaxrl_llm.report import logs, run_warnings
from jaxrl_llm.run import trackers


def said(folder):
    return " ".join(report.warnings(folder))


def test_metrics_are_grouped_by_prefix_and_zeros_are_left_out(tmp_path):
    rising = list(range(20))
    metrics = {"reward": rising, "critic/loss": [None, *rising[1:]], "lr": 0.25, "idle": 0}
    page = Page(make(tmp_path, metrics | {"never": None, "label": "text"}))
    assert list(page.charts) == ["reward", "critic/loss"]
    assert page.source.index("<h2>critic</h2>") < page.source.index("critic/loss")
    assert "Constant: lr 0.25" in page.text
    assert not re.search(r"idle|never|\bnan\b", page.text)
    (line,), (gapped,) = page.charts.values()
    np.testing.assert_allclose(line[:, 0], np.arange(5, 101, 5))
    np.testing.assert_allclose(np.diff(line[:, 1]), -4.7, atol=0.11)  # up the page
    assert len(gapped) == 19


@pytest.mark.parametrize("steps", [0, 1, 20])
def test_a_preference_run_with_few_metrics_has_a_page(tmp_path, steps):
    metrics = {"margin": list(range(1, 21)), "tied_groups": 1, "truncated": 1}
    page = Page(make(tmp_path, metrics, {"offline": True}, steps, samples=[]))
    assert f"{steps} of 20 steps." in page.text
    assert ("margin" in page.text, "No step has been logged" in page.text) == (steps > 0, not steps)
    assert "Warnings" not in page.text


def test_held_out_scores_come_with_their_intervals(tmp_path):
    held_out = [
        {"step": 0, "reward": 0.25, "accuracy": 0.25, "problems": 40},
        {"step": 10, "reward": 0.5, "accuracy": 0.5, "interval": [0.35, 0.65], "by": {"a": 1}},
        {"step": 20, "reward": None, "accuracy": None, "interval": [None, None]},
    ]
    held_out[1] |= {"avg@8": 0.4, "intervals": {"avg@8": [0.3, 0.5]}, "by_problem": {"id7": 1}}
    page = Page(make(tmp_path, {}, held_out=held_out))
    assert list(page.charts) == ["held-out accuracy", "held-out avg@8"]
    assert page.source.count("<polygon") == 2
    assert "id7" not in page.text
    assert page.charts["held-out accuracy"][0][:, 0].tolist() == [0, 50]
    assert '10 0.5 0.5 missing 0.35 to 0.65 {"a": 1}' in page.text


def test_text_stays_text_and_the_page_loads_nothing(tmp_path):
    sample = {
        "step": 1,
        "prompt": [{"role": "system", "content": "s"}, {"role": MARKUP, "content": "p" + MARKUP}],
        "completion": f"c{MARKUP}\x00\ud800",
        "rewards": {"r" + MARKUP: None},
    }
    metrics = {f"objective/{MARKUP}/tied": list(range(20)), f"{MARKUP}/x": 1}
    held_out = [{"step": 0, "reward": 1, MARKUP: MARKUP, "examples": [sample]}]
    settings = {"method": "m" + MARKUP, MARKUP: [MARKUP]}
    one = make(tmp_path / "<img src=x>", metrics, settings, samples=[sample], held_out=held_out)
    for page in Page(one), Page(one, make(tmp_path / "b", {})):
        assert not {"script", "img", "link"} & {tag for tag, _ in page.tags}
        assert not any({"src", "href"} & set(attrs) for _, attrs in page.tags)
        assert all(start + MARKUP in page.text for start in "pcrm")
        assert f"c{MARKUP}␀?" in page.text
        assert f"objective/{MARKUP}/tied" in page.charts


def test_a_long_run_has_a_small_page_that_keeps_its_spikes_and_its_ends(tmp_path):
    long = [{"role": "assistant", "content": "start" + "x" * 9992 + "end"}]
    samples = [{"step": i, "completion": f"<{i}>"} for i in range(1, 10_000)]
    samples += [{"step": 10_000, "completion": long, "rewards": {"r": i}} for i in range(64)]
    reward = [0.0] * 10_000
    reward[4321] = 1000.0
    page = Page(make(tmp_path, {"reward": reward}, steps=10_000, samples=samples))
    assert len(page.source) < 60_000
    assert re.findall(r"<(\d+)>", page.text) == ["1", "2001", "4001", "6000", "8000"]
    assert re.findall(r"r (\d+) start", page.text) == [str(i) for i in range(63, -1, -9)]
    assert page.text.count("7,000 characters left out") == page.text.count("xend") == 8
    assert ">1000</text>" in page.source


def test_an_overlay_shows_each_run_and_the_settings_that_differ(tmp_path):
    a = make(tmp_path / "a/run", {"reward": 1, "own": 2}, {"lr": 0.1, "ddof": 1})
    b = make(tmp_path / "b/run", {"reward": 2, "truncated": 1}, {"lr": 0.2}, steps=10)
    page = Page(a, b)
    assert [line[-1, 0] for line in page.charts["reward"]] == [100, 50]
    assert len(page.charts["own"]) == 1
    assert "Settings that differ 2 of 8 a/run b/run lr 0.1 0.2 ddof 1 — Training" in page.text
    assert "b/run : 100% of completions were truncated" in page.text


def test_the_command_rebuilds_the_page_of_a_run_killed_in_mid_line(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in "ab":
        make(Path(name), {"reward": 1}, steps=7)
    for log in ("metrics", "samples", "held_out"):
        with Path(f"a/{log}.jsonl").open("a") as file:
            file.write('{"step": 8, "rew')
    for words, out in (
        ("a", "a/report.html"),
        ("a b", "runs.html"),
        ("a --out c/d.html", "c/d.html"),
    ):
        tyro.cli(Report, args=words.split()).run()
        assert "7 of 20 steps" in Path(out).read_text("utf-8")


@pytest.mark.parametrize(
    ("file", "content", "words", "message"),
    [
        ("", "", "nowhere", "nowhere is not a run folder"),
        ("", "", "a/metrics.jsonl", "is not a run folder"),
        ("config.json", '{"model_type": "llama"}', "a", "a is not a run folder"),
        ("config.json", '{"format_version": 1, "settings": {"kind": "sweep"}}', "a", "finished"),
        ("config.json", '{"format_version": 9, "settings": {}}', "a", "version 9.*Upgrade"),
        ("metrics.jsonl", '{"step": 1, "rew\n', "a", "metrics.jsonl has a line that is not JSON"),
        ("samples.jsonl", '{"step": 1}\n[]\n', "a", "Line 2 of .*samples.jsonl has no step"),
        ("", "", "a --out a/metrics.jsonl", "ends in .html"),
        ("", "", "a --out a/config.json/page.html", "Cannot write a/config.json/page.html"),
        ("", "", "a b c d e f g h i j k", "from 1 to 10 runs"),
    ],
)
def test_bad_input_is_named(file, content, words, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    make(Path("a"), {"reward": 1})
    if file:
        Path("a", file).write_text(content)
    with pytest.raises(InputError, match=message):
        tyro.cli(Report, args=words.split()).run()


@pytest.mark.parametrize(
    ("name", "bad", "fine", "message"),
    [
        ("tied_groups", [0] * 15 + [1] * 5, [1] * 15 + [0.8] * 5, "100% of groups were tied"),
        ("truncated", 0.75, [1] * 15 + [0.5] * 5, "75% of completions were truncated"),
        ("entropy", [2] * 9 + [0.1] * 11, [2] * 9 + [0.3] * 11, "collapsed from 2 to 0.1"),
        ("entropy", [2] * 9 + [0] * 11, [-1] * 9 + [-2] * 11, "collapsed from 2 to 0"),
        ("skipped_updates", [0] * 18 + [1, 2], 0, "3 update.*first in step 19"),
        ("missing_rewards", 2, 0, "40 reward.* missing"),
    ],
)
def test_a_warning_fires_only_on_its_symptom(name, bad, fine, message, tmp_path):
    (warning,) = report.warnings(make(tmp_path, {name: bad}, {"eps_high": 0.2}))
    assert re.search(message, warning)
    assert warning in Page(tmp_path).text
    for quiet in fine, None:
        assert report.warnings(make(tmp_path, {name: quiet}, {"eps_high": 0.2})) == []


def printed(folder):
    return run_warnings.to_act_on(logs.read(folder))


def test_ties_are_no_fault_if_the_method_learns_from_them(tmp_path):
    tied = {"tied_groups": 0.95, "clip_fraction": 0, "sas/max_visits": 1}
    assert not said(make(tmp_path, tied, {"group": 1, "eps_high": 0.2}))
    assert not said(make(tmp_path, tied | {"utilisation": 0.5}))
    assert not said(make(tmp_path, tied | {"kl_teacher": 0.1, "utilisation": 0.05}))
    assert "tied" in said(make(tmp_path, tied | {"utilisation": 0.05}))


def test_a_run_that_has_learnt_prints_nothing_about_ties_and_entropy(tmp_path):
    settled = {"tied_groups": [0.5] * 10 + [1] * 10, "entropy": [2] * 10 + [0.1] * 10}
    assert not printed(make(tmp_path, settled | {"reward": [0.1] * 10 + [1] * 10}))
    assert len(printed(make(tmp_path, settled | {"reward": [0.1, None] * 5 + [0] * 10}))) == 2
    assert printed(make(tmp_path, {"truncated": 0.8}))
    assert not printed(make(tmp_path, {"truncated": 0.8}, tasks.arithmetic().describe()))


def test_rewards_that_share_out_the_rows_are_not_called_missing(tmp_path):
    metrics = {"missing_rewards": 32, "reward": 0.5}
    for name, means in ("a", [0.5, None] * 10), ("b", 0.5):
        metrics |= {f"objective/{name}/{x}": means for x in ("mean", "std", "tied")}
    assert not said(make(tmp_path, metrics))
    for fault in {"missing_rewards": 33}, {"objective/a/mean": None}, {"reward": [1, None] * 10}:
        assert "missing" in said(make(tmp_path, metrics | fault))


@pytest.mark.parametrize(
    ("advantage", "case", "fires"),
    [
        (advantages.grpo, "smaller", True),
        (advantages.grpo, "rare", True),
        (advantages.grpo, "equal", False),
        (advantages.grpo, "agreeing", False),
        (advantages.grpo, "constant", False),
        (advantages.mo_grpo, "smaller", False),
        (advantages.mo_grpo, "rare", False),
    ],
)
def test_a_reward_dominates_only_if_another_is_drowned(advantage, case, fires, tmp_path):
    loud, noise = np.random.default_rng(0).normal(size=(2, 400, 8))
    others = {"smaller": noise / 10, "rare": (noise > 2.5) / 10, "equal": noise}
    others |= {"agreeing": loud / 10, "constant": 0 * noise}
    rewards = np.stack([others[case], loud], -1)
    logged = jax.jit(diagnostics.objectives)(rewards, jax.jit(advantage)(rewards))
    metrics = {name.format("quiet", "org/loud"): float(x) for name, x in logged.items()}
    assert (
        bool(re.search("'org/loud'.* dominates .*'quiet'", said(make(tmp_path, metrics)))) == fires
    )
    assert len(report.warnings(tmp_path)) == fires


def real(method, task, out, **options):
    return train(method, task.policy(), task, mesh=ONE, progress=False, out=out, **options).out


def test_grpo_on_the_bandit_is_dominated_which_only_the_page_says(tmp_path):
    run = real("grpo", tasks.bandit(), tmp_path, steps=60, lr=0.03, kl_coef=0, checkpoint_every=60)
    entropy, dominated = report.warnings(run)
    assert "Entropy collapsed from 3." in entropy
    assert re.search("'r1'.* dominates .*'r2'.*'r3'", dominated)
    assert not printed(run)
    assert {"objective/r3/mean", "monitor/expected_reward"} < set(Page(run).charts)
    assert "dominates" in (run / "report.html").read_text("utf-8")


def test_dcpo_is_warned_on_hopeless_questions_and_not_on_fair_ones(tmp_path):
    options = {"lr": 0.3, "epochs": 4, "warmup_steps": 0, "checkpoint_every": 20}
    hopeless = real("dcpo", tasks.questions(success=[0]), tmp_path / "a", steps=10, **options)
    (tied,) = printed(hopeless)
    assert "100% of groups were tied" in tied
    assert not said(real("dcpo", tasks.questions(), tmp_path / "b", steps=20, **options))


def track_with_a_restart(name, folder):
    """Steps 1 to 4, then 3 to 5 again from a checkpoint at step 2."""
    for done, last in (0, 4), (2, 5):
        with trackers.tracking([name], folder, {"lr": 0.1, "steps": last}, done) as tracker:
            for step in range(done + 1, last + 1):
                line = {"step": step, "reward": np.float32(step / 2), "loss": np.nan, "text": "x"}
                tracker.log(step, line)
            tracker.log(last, {"held_out/reward": 0.25})


def test_tensorboard_reads_each_step_of_a_resumed_run_once(tmp_path):
    from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator

    track_with_a_restart("tensorboard", tmp_path)
    events = EventAccumulator(str(tmp_path / "tensorboard")).Reload()
    assert {
        tag: [(x.step, x.tensor_proto.float_val[0]) for x in events.Tensors(tag)]
        for tag in events.Tags()["tensors"]
    } == {"reward": [(i, i / 2) for i in range(1, 6)], "held_out/reward": [(5, 0.25)]}


@pytest.fixture
def offline_wandb(tmp_path, monkeypatch):
    variables = {"MODE": "offline", "ERROR_REPORTING": "false", "SILENT": "true"}
    variables |= {"API_KEY": "f00d" * 10, "X_DISABLE_STATS": "true", "X_DISABLE_META": "true"}
    variables |= {f"{x}_DIR": str(tmp_path / x) for x in ("CACHE", "CONFIG", "DATA")}
    for name, value in variables.items():
        monkeypatch.setenv(f"WANDB_{name}", value)
    import wandb

    yield wandb
    wandb.teardown()


def wandb_records(path):
    """The records in an offline run's file, which has to be under one block of 32 kB."""
    from wandb.proto.wandb_internal_pb2 import Record

    data = path.read_bytes()[7:]
    while data:
        end = 7 + int.from_bytes(data[4:6], "little")
        yield Record.FromString(data[7:end])
        data = data[end:]


def test_wandb_gets_each_step_of_a_resumed_run_once_and_keeps_no_key(
    offline_wandb, tmp_path, capsys
):
    folder = tmp_path / "run"
    folder.mkdir()
    track_with_a_restart("wandb", folder)
    records = [x for path in sorted(folder.rglob("*.wandb")) for x in wandb_records(path)]
    rows = [
        {item.key or item.nested_key[0]: json.loads(item.value_json) for item in x.history.item}
        for x in records
        if x.HasField("history")
    ]
    assert [(row["_step"], row["reward"]) for row in rows] == [(i, i / 2) for i in range(1, 6)]
    assert rows[-1]["held_out/reward"] == 0.25
    (run_id,) = {x.run.run_id for x in records if x.HasField("run")}
    assert not any(b"f00df00d" in x.read_bytes() for x in folder.rglob("*") if x.is_file())
    with pytest.raises(InputError, match="a reward"), trackers.tracking(["wandb"], folder, {}, 0):
        raise InputError("a reward raised")  # in another run, since there was no checkpoint
    assert "Traceback" not in capsys.readouterr().err
    assert json.loads((folder / "wandb.json").read_text())["id"] != run_id


def test_wandbs_refusal_is_passed_on(offline_wandb, tmp_path, monkeypatch):
    monkeypatch.setenv("WANDB_PROJECT", "a/b")
    with (
        pytest.raises(InputError, match=r"W&B did not start: .*a/b"),
        trackers.tracking(["wandb"], tmp_path, {}),
    ):
        pass


def test_an_unknown_or_absent_tracker_is_refused(monkeypatch):
    with pytest.raises(InputError, match=r"Unknown tracker 'mlflow'\. Use tensorboard or wandb"):
        trackers.check(["mlflow"])
    monkeypatch.setitem(sys.modules, "tensorboardX", None)
    with pytest.raises(InputError, match="pip install tensorboardX"):
        trackers.check(["tensorboard"])
