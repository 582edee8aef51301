"""Scores and their intervals, the `eval` command, win rates, and evaluation during training."""

import dataclasses
import errno
import itertools
import json
from functools import partial
from pathlib import Path

import jax
import numpy as np
import pytest
import tyro
from scipy import stats
from tiny import ONE, assert_close

import jaxrl_llm
from jaxrl_llm import InputError, evaluate, evaluate_completions, methods, policies, rewards, tasks
from jaxrl_llm.cli.evaluate import Eval
from jaxrl_llm.data import table
from jaxrl_llm.evaluation import answering, scores, wins
from jaxrl_llm.rollouts import held_out
from jaxrl_llm.sampling.engine import Engine
from jaxrl_llm.step.state import State

PROBLEMS = [{"prompt": "Say " + chr(60 + 7 * i), "number": i} for i in range(10)]


def command(*args):
    tyro.cli(Eval, args=list(map(str, args))).run()


def save(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def read(path):
    text = path.read_text()
    return json.loads(text) if path.suffix == ".json" else list(map(json.loads, text.splitlines()))


def answers(*problems):
    """Each problem's samples, whose right answer is 1."""
    return [
        {"prompt": f"Problem {i}", "completion": x and f"\\boxed{{{x}}}", "answer": "1"}
        for i, samples in enumerate(problems)
        for x in samples
    ]


def lucky(completion_ids, number):
    return [float((ids[0] + n) % 3 == 0) for ids, n in zip(completion_ids, number, strict=True)]


@pytest.fixture(scope="module")
def policy(model_folder):
    return policies.language_model(model_folder, max_new_tokens=3)


@pytest.mark.parametrize("right", [0, 1, 15, 30])
def test_the_interval_is_wilsons_and_copied_samples_do_not_narrow_it(right):
    rows = answers(*["1"] * right, *["2"] * (30 - right))
    wanted = stats.binomtest(right, 30).proportion_ci(method="wilson")
    for copies in (1, 32):
        result = evaluate_completions(rows * copies)
        assert (result.problems, result.accuracy) == (30, right / 30)
        assert result.interval == pytest.approx(tuple(wanted), abs=1e-12)


def test_pass_at_k_is_the_share_of_subsets_with_a_right_sample():
    for right, k in itertools.product(range(7), range(1, 7)):
        subsets = itertools.combinations([1] * right + [0] * (6 - right), k)
        assert scores.pass_at(k, right, 6) == pytest.approx(np.mean(list(map(any, subsets))))
    found = evaluate_completions(answers("1234")).scores
    assert [found[name].mean for name in ("avg@4", "pass@2", "pass@4")] == [0.25, 0.5, 1]
    with pytest.raises(InputError, match="pass@5 needs k from 1 to the 4 samples"):
        scores.pass_at(5, 1, 4)


def test_a_vote_joins_equal_answers_splits_ties_and_ignores_silence():
    votes = [["1", "1.0", "2", "3"], "1122", "1222", ["1", "", "", ""], [""] * 4]
    found = evaluate_completions(answers(*votes)).scores["majority@4"]
    assert list(found.by_problem.values()) == [1, 0.5, 0, 1, 0]


def test_problems_count_equally_and_one_without_a_gold_is_left_out():
    rows = [*answers("111111", "22"), {"prompt": "No gold", "completion": "1"}]
    result = evaluate_completions(rows)
    assert (result.accuracy, result.problems) == (0.5, 2)
    assert "1 of 9 completions have no gold answer and are left out." in result.notes


def test_other_rewards_get_a_mean_and_an_interval_that_is_never_a_point():
    def given(value):
        return value

    values = np.random.default_rng(0).normal(5, 3, 400)
    rows = [{"id": i, "completion": "", "value": x, "answer": "1"} for i, x in enumerate(values)]
    result = evaluate_completions(rows, [given, rewards.math])
    assert result.accuracy is None
    assert list(result.scores) == ["avg@1", "objective/given", "objective/math"]
    student = stats.ttest_1samp(values, 0).confidence_interval()
    assert result.interval == pytest.approx(tuple(student), abs=0.01)
    low, high = evaluate_completions([x | {"value": 7} for x in rows], [given]).interval
    assert low < 7 < high


def test_a_sum_that_lacks_one_reward_is_taken_as_in_training():
    def half(completions):
        return [10, None]

    result = evaluate_completions(answers("1", "1"), [rewards.math, half])
    assert [row["reward"] for row in result.rows] == [11, 1]
    assert (result.scores["avg@1"].mean, len(result.scores["objective/half"].by_problem)) == (6, 1)
    one_group = evaluate_completions(answers("12"), [rewards.math, half])
    wanted = jaxrl_llm.advantages.total(np.array([[[1, 10], [0, np.nan]]]))[0].tolist()
    assert [row["reward"] for row in one_group.rows] == wanted == [11, 10]


def test_one_of_two_columns_of_responses_must_be_chosen(tmp_path):
    path = save(tmp_path / "a.jsonl", [{"response": "2", "prediction": "3", "answer": "2"}])
    with pytest.raises(InputError, match=r"prediction or response.*--completion-column"):
        command("--completions", path, "--out", tmp_path / "out")
    command("--completions", path, "--completion-column", "response", "--out", tmp_path / "out")
    assert read(tmp_path / "out/eval.json")["accuracy"] == 1


def test_a_baseline_may_have_two_golds_and_a_reply_that_looks_like_messages(tmp_path):
    row = {"prompt": "P", "completion": '[{"content": "hi"}]', "answer": "2", "ground_truth": "3"}
    evaluate_completions([row], out=tmp_path)
    assert [*wins.baseline_outputs(tmp_path, [row]).values()] == [row["completion"]]


def test_a_full_disk_is_named(tmp_path, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(Path, "write_bytes", full)
    with pytest.raises(InputError, match=r"Cannot write .*graded\.jsonl: No space left"):
        evaluate_completions(answers("1"), out=tmp_path)


def test_an_evaluation_resumes_with_other_rewards(policy, tmp_path):
    rows, loose = [x | {"answer": "1"} for x in PROBLEMS], partial(rewards.math, tolerance=0.1)
    with pytest.raises(InputError, match="completions are kept"):
        evaluate(policy, tasks.TextTask(rows, [lambda: []]), batch=4, out=tmp_path)
    result = evaluate(policy, tasks.TextTask(rows, [lucky, loose]), batch=4, out=tmp_path)
    assert result.settings["reward_settings"] == [None, {"tolerance": 0.1}]


def test_a_runs_folder_is_evaluated_as_it_was_trained(model_folder, tmp_path):
    policy = policies.language_model(model_folder, max_new_tokens=3, thinking=False)
    task, run = tasks.TextTask(PROBLEMS, [lucky], system="S"), tmp_path / "run"
    options = {"steps": 1, "prompts": 2, "group": 2, "seed": 3, "progress": False}
    jaxrl_llm.train(methods.dr_grpo, policy, task, mesh=ONE, out=run, **options)
    data = save(tmp_path / "data.jsonl", PROBLEMS[:2])
    command("--model", run, "--data", data, "--reward", "brevity", "--out", tmp_path / "out")
    settings = read(tmp_path / "out/eval.json")["settings"]
    assert settings["max_new_tokens"] == 3
    assert [settings[x] for x in ("thinking", "system", "training_seed")] == [False, "S", 3]


def test_every_problem_is_scored_once_whatever_the_batch(policy):
    task = tasks.TextTask(PROBLEMS, [lucky])
    small, large = (evaluate(policy, task, samples=5, batch=size) for size in (4, 16))
    for result in (small, large):
        assert result.problems == 10
        assert [x["number"] for x in result.rows] == [*np.repeat(range(10), 5), *range(10)]
        assert result.accuracy == pytest.approx(np.mean([x["correct"] for x in result.rows[:50]]))
        assert len({x["completion"] for x in result.rows[:50]}) > 35
    assert small.rows == large.rows
    assert 0 < small.scores["greedy"].mean == large.scores["greedy"].mean < 1


def test_a_failure_loses_no_completion_and_nothing_is_overwritten(policy, tmp_path, on_host):
    def broken(completions):
        raise RuntimeError("down")

    run = partial(evaluate, policy, samples=5, batch=4)
    wanted = run(tasks.TextTask(PROBLEMS, [lucky]))
    with pytest.raises(InputError, match=r"broken raised RuntimeError.*completions are kept"):
        run(tasks.TextTask(PROBLEMS, [broken]), out=tmp_path)
    with pytest.raises(InputError, match="other settings: seed was 0"):
        run(tasks.TextTask(PROBLEMS, [lucky]), seed=1, out=tmp_path)
    saved = tmp_path / "completions.jsonl"
    saved.write_bytes(saved.read_bytes()[:-20])  # as if killed while writing the last batch
    calls, sample = [], Engine.sample
    on_host(Engine, "sample", lambda *x, **k: calls.append(1) or sample(*x, **k))
    resumed = run(tasks.TextTask(PROBLEMS, [lucky]), out=tmp_path)
    assert (len(calls), resumed.rows, len(read(saved))) == (1, wanted.rows, 60)
    assert jaxrl_llm.Evaluation.load(tmp_path).scores == wanted.scores
    with pytest.raises(InputError, match="holds an evaluation already"):
        run(tasks.TextTask(PROBLEMS, [lucky]), out=tmp_path)


def test_the_command_writes_results_that_grade_the_same_again(model_folder, tmp_path, capsys):
    rows = [{"question": f"What is {i}?", "answer": str(i)} for i in range(6)]
    data = save(tmp_path / "data.jsonl", [*rows, rows[0], {"question": "x" * 99, "answer": "1"}])
    first, again = tmp_path / "first", tmp_path / "again"
    limits = "--max-new-tokens", 8, "--max-prompt-tokens", 40
    command("--model", model_folder, "--data", data, "--samples", 8, *limits, "--out", first)
    result, graded = read(first / "eval.json"), read(first / "graded.jsonl")
    assert (result["problems"], result["settings"]["dropped"], len(graded)) == (6, 1, 48)
    assert result["accuracy"] == pytest.approx(np.mean([row["correct"] for row in graded]))
    assert result["interval"][0] <= result["accuracy"] < result["interval"][1]
    assert [*result["scores"]] == ["avg@8", "pass@2", "pass@4", "pass@8", "majority@8", "greedy"]
    printed = capsys.readouterr().out
    assert all(x in printed for x in ("Dropped 1 of 7 prompts", "1 duplicate", "were cut off"))
    command("--completions", first / "completions.jsonl", "--out", again)
    assert read(again / "eval.json")["by_problem"] == result["by_problem"]


def test_rows_without_prompts_are_problems_unless_told_otherwise(tmp_path, capsys):
    rows = [{"completion": f"It is {x}", "answer": gold} for gold in (1, 2) for x in (1, 1, 3)]
    path = save(tmp_path / "made.jsonl", rows)
    command("--completions", path, "--out", tmp_path / "a")
    assert [x["correct"] for x in read(tmp_path / "a/graded.jsonl")] == [True] * 2 + [False] * 4
    assert "2 repeat others" in capsys.readouterr().out
    command("--completions", path, "--samples", 3, "--out", tmp_path / "b")
    assert [read(tmp_path / x / "eval.json")["problems"] for x in "ab"] == [6, 2]
    with pytest.raises(InputError, match=r"samples is 2, but the problems have \[1, 2\] rows"):
        command("--completions", path, "--samples", 2, "--out", tmp_path / "c")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--model m", "Give --model and --data"),
        ("--model m --data d --samples -1", "samples must be a whole number"),
        ("--model m --data d --batch 0", "batch must be a whole number"),
        ("--model m --data d --limit 0", "--limit must be 1 or more"),
        ("--model m --data d --out .", "holds other files"),
        ("--model m --data d --out rows.jsonl", "is a file"),
        ("--model m --baseline rows.jsonl", "--baseline needs --judge"),
        ("--model m --data d --judge j", "--judge needs --baseline"),
        ("--model m --data other.jsonl --baseline rows.jsonl --judge j", "no output for 1 of"),
        ("--completions rows.jsonl --temperature 0.5", "--temperature does not apply"),
    ],
)
def test_bad_input_is_refused_before_a_model_is_loaded(flags, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save(tmp_path / "rows.jsonl", answers("1"))
    save(tmp_path / "other.jsonl", [{"prompt": "Other"}])
    with pytest.raises(InputError, match=message):
        command(*flags.split())
    assert len([*tmp_path.iterdir()]) == 2


def test_a_benchmarks_name_gives_its_hub_id_and_split(monkeypatch):
    monkeypatch.setattr(table, "load_for", lambda read, id, to_score, **options: (id, options))
    assert Eval(data="MATH-500")._table() == ("HuggingFaceH4/MATH-500", {"split": "test"})
    wanted = "openai/gsm8k", {"config": "main", "split": "train"}
    assert Eval(data="gsm8k", split="train")._table() == wanted


class LikesLength(rewards.Judge):
    """Likes the longer response, and whichever comes first."""

    def __init__(self):
        self.settings, self.seen = {"judge": "likes length"}, []

    def _choose(self, questions, options):
        pairs = [json.loads(question.split("\n\n")[1]) for question in questions]
        self.seen += pairs
        longer = np.array([len(x["response_A"]) - len(x["response_B"]) for x in pairs])
        return (0.6 + 0.35 * np.tanh(longer / 30)).tolist()


def test_length_control_removes_a_lead_that_is_only_length(tmp_path):
    lengths, judge = np.random.default_rng(0).integers(80, 180, 200), LikesLength()
    baseline = [{"instruction": f"Task {i}", "output": "b" * 100} for i in range(200)]
    rows = [
        {"prompt": f"Task {i}", "completion": "<think>private</think>\n" + "a" * n, "uid": f"u{i}"}
        for i, n in enumerate(lengths)
    ]
    path, out = save(tmp_path / "baseline.jsonl", baseline[::-1]), tmp_path / "out"
    found = evaluate_completions(rows, model="mine", baseline=path, judge=judge, out=out).scores
    assert found["win_rate"].mean == pytest.approx(
        0.5 + 0.35 * np.tanh((lengths - 100) / 30).mean()
    )
    assert found["win_rate"].interval[0] > 0.6
    low, high = found["length_controlled_win_rate"].interval
    assert 0.47 < low < 0.5 < high < 0.53
    assert (
        "200 problems, paired" in jaxrl_llm.compare(out, out, "length_controlled_win_rate").design
    )
    assert "private" not in str(judge.seen)
    reply = "a" * lengths[0]
    alpaca, arena = read(out / "alpaca_eval.json"), read(out / "arena_hard.jsonl")
    assert alpaca[0] == {"instruction": "Task 0", "output": reply, "generator": "mine"}
    assert (len(alpaca), len(arena), arena[0]["uid"], arena[0]["model"]) == (200, 200, "u0", "mine")
    assert arena[0]["messages"][-1]["content"]["answer"] == reply


def test_outputs_are_exported_without_a_gold_and_an_open_trace_is_no_reply(model_folder, tmp_path):
    data = save(tmp_path / "data.jsonl", [{"prompt": "Hi"}, {"prompt": "Hi <think>"}])
    command("--model", model_folder, "--data", data, "--max-new-tokens", 3, "--out", tmp_path / "a")
    result, graded = read(tmp_path / "a/eval.json"), read(tmp_path / "a/graded.jsonl")
    assert (result["accuracy"], result["problems"], result["scores"]) == (None, 2, {})
    outputs = [row["output"] for row in read(tmp_path / "a/alpaca_eval.json")]
    assert all(row["completion"].strip() for row in graded)
    assert outputs == [graded[0]["completion"].strip(), ""]


def test_held_out_samples_leave_training_alone_and_lanes_match_runs(policy, on_host, tmp_path):
    others = [row | {"prompt": row["prompt"].replace("Say", "Add")} for row in PROBLEMS]
    task = tasks.TextTask(others, [lucky], held_out=PROBLEMS)
    options = {"steps": 1, "prompts": 2, "group": 2, "lr": 0.01, "progress": False}
    train = partial(jaxrl_llm.train, methods.dr_grpo, policy, mesh=ONE, seed=1, **options)
    plain, given, original = train(dataclasses.replace(task, held_out=())), [], held_out.evaluate

    def with_samples(*args, **_):
        given.append(args)
        return original(*args[:3], samples=3)

    on_host(held_out, "evaluate", with_samples)
    run = train(task, out=tmp_path)
    assert_close(jax.device_get(run.policy.params), plain.policy.params, 0)
    before, after = read(tmp_path / "held_out.jsonl")
    greedy = evaluate(policy, task, batch=4).scores["greedy"]
    assert (before["accuracy"], before["interval"]) == (greedy.mean, list(greedy.interval))
    assert (before["by_problem"]["greedy"], before["problems"]) == (greedy.by_problem, 10)
    assert 0 < before["avg@3"] < before["pass@2"] < before["pass@3"]
    assert "10 problems, paired" in jaxrl_llm.compare(tmp_path, tmp_path).design

    programs = {}

    def lanes(name, function, *args, donate=False):
        return programs.setdefault(name, jax.jit(jax.vmap(partial(function, lanes.setup))))(*args)

    lanes.setup, lanes.mesh = given[0][0].compiler.setup, None
    params = policy.params, run.policy.params
    stacked = jax.tree.map(lambda *x: np.stack(x), *params)
    state = State(stacked, None, None, np.ones(2, np.uint32), np.zeros(2), None)
    both = original(Engine(lanes), state, given[0][2], samples=3)
    assert [x["by_problem"] for x in both] == [before["by_problem"], after["by_problem"]]
    assert [x["reward"] for x in both] == [before["reward"], after["reward"]]


def test_a_long_prompt_is_answered_alone_and_keeps_its_place(policy, on_host):
    rows = [{"prompt": text, "number": 1} for text in ("a", "b" * 20, "c", "d" * 30, "e")]
    task, widths, sample = tasks.TextTask(rows, [lucky]), [], Engine.sample
    together = evaluate(policy, task, batch=4, progress=False).rows
    on_host(answering, "LONG_PROMPT", 16)
    on_host(Engine, "sample", lambda *x, **k: widths.append(x[3].tokens.shape) or sample(*x, **k))
    assert evaluate(policy, task, batch=4, progress=False).rows == together
    assert widths == [(5, 16), (1, 32), (1, 32)]
