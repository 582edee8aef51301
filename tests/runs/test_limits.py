"""Length limits that nobody set come from the data and the model's context."""

import json
import random

import pytest
import tiny
from hypothesis import given
from hypothesis import strategies as st
from tiny import ONE

from jaxrl_llm import evaluate, policies, tasks, train
from jaxrl_llm.tasks import limits
from jaxrl_llm.tasks.encoded import Encoded
from jaxrl_llm.tasks.given import Given

CONTEXT = tiny.SIZES["max_position_embeddings"]


@pytest.fixture(scope="module")
def policy(model_folder):
    """Each x is one token."""
    return policies.language_model(model_folder)


def anything(completions):
    return [0.0] * len(completions)


@given(st.lists(st.tuples(st.integers(1, 1900), st.integers(1, 1900)), min_size=1, max_size=150))
def test_given_responses_are_cut_only_by_the_context(policy, sizes):
    # Two letters are one token, so the longest text is not always the one with most tokens.
    rows = [{"prompt": "x" * a, "completion": ("ab" if b % 2 else "y") * b} for a, b in sizes]
    task = tasks.TextTask(rows)
    data = Given(task, task.rows, limits.fitted(policy, task, given=True), paired=False)
    kept = [len(sides[0]) for sides in data._given]
    assert kept == [min(b + 1, CONTEXT - a) for a, b in sizes]  # with the stop token


@pytest.mark.parametrize("seed", range(6))
def test_the_limit_for_pairs_is_that_of_tokenising_every_row(policy, seed):
    rng = random.Random(seed)

    def reply():
        return rng.choice(["ab", "y", "é"]) * rng.randint(1, 300)

    rows = [{"prompt": f"{i}", "chosen": reply(), "rejected": reply() + "!"} for i in range(300)]
    task = tasks.TextTask(rows, chat=bool(seed % 2))
    longest = Given(task, rows, policy.replace(max_new_tokens=1024), True).lengths[:, 1].max()
    assert limits.fitted(policy, task, given=True, paired=True).max_new_tokens == longest


def test_dpo_trains_on_the_whole_of_long_pairs_and_resumes_with_its_limit(policy, tmp_path, capsys):
    same = "y" * 300
    rows = [{"prompt": "x" * n, "chosen": same + "es", "rejected": same + "!"} for n in (5, 1100)]
    for steps in (1, 2):
        options = {"steps": steps, "prompts": 2, "mesh": ONE, "out": tmp_path}
        run = train("dpo", policy, tasks.TextTask(rows), **options)
    assert run.metrics["length_max"].tolist() == [303, 303]
    assert run.metrics["truncated"].tolist() == [0, 0]
    assert "Dropped" not in capsys.readouterr().err
    assert json.loads((tmp_path / "config.json").read_text())["settings"]["max_new_tokens"] == 303
    assert run.policy.max_new_tokens == 1024  # for whatever it is asked next


@pytest.mark.parametrize(
    ("prompt", "solution", "wanted"),
    [(10, 0, 1024), (10, 100, 1024), (10, 1000, 1536), (1500, 0, 548), (700, 1000, 1348)],
)
def test_a_sampled_response_has_room_for_the_datas_solutions(policy, prompt, solution, wanted):
    rows = [{"prompt": "x" * prompt, "solution": "y" * solution}, {"prompt": "z"}]
    task = tasks.TextTask(rows[1:], [anything], held_out=rows[:1])
    fitted = limits.fitted(policy, task)
    assert fitted.max_new_tokens == wanted
    assert Encoded(task, task.held_out, fitted).dropped == 0


def test_a_limit_that_was_set_stays(policy, model_folder):
    task = tasks.TextTask([{"prompt": "x", "completion": "y" * 1500}])
    loaded = policies.language_model(model_folder, max_new_tokens=1024)
    for own in (loaded, policy.replace(max_new_tokens=1024)):
        assert limits.fitted(own, task, given=True).max_new_tokens == 1024


def test_a_model_that_reasons_gets_room_for_its_trace(tmp_path):
    tiny.save_model(tmp_path, "qwen2", max_position_embeddings=32768)
    tiny.save_tokenizer(tmp_path, template=tiny.THINKING["qwen3"])
    found = [policies.language_model(tmp_path, thinking=x).max_new_tokens for x in (True, False)]
    assert found == [4096, 1024]


def test_an_evaluation_answers_a_long_prompt_in_the_room_that_it_leaves(policy):
    result = evaluate(policy, tasks.TextTask([{"prompt": "x" * 1780}], [anything]), progress=False)
    assert (result.problems, result.settings["max_new_tokens"]) == (1, CONTEXT - 1780)


@pytest.mark.parametrize(
    ("prompt", "solution", "wanted"), [(1024, 683, 1024), (1025, 1, 1023), (1, 684, 1536)]
)
def test_one_row_among_many_with_more_bytes_still_sets_the_limit(policy, prompt, solution, wanted):
    rows = [{"prompt": "ab" * (600 + i), "solution": "ab" * (400 + i)} for i in range(200)]
    rows = [x | {"prompt": "z"} for x in rows] if prompt == 1 else rows
    rows.append({"prompt": "x" * prompt, "solution": "y" * solution})
    assert limits.fitted(policy, tasks.TextTask(rows, [anything])).max_new_tokens == wanted
