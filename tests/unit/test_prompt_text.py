"""A closing instruction, and rubrics in text: what the model, critic and judge are shown."""

import json

import numpy as np
import pytest

from jaxrl_llm import InputError, evaluate_completions, policies, rewards, tasks
from jaxrl_llm.cli import main
from jaxrl_llm.tasks.encoded import Encoded
from jaxrl_llm.tasks.privileged import Privileged

BOX = r"Use \boxed{}."
RUBRIC = "1. Rhymes. [Hard Rule]\n2. Is short. [Principle]\n3. Is kind:\n   1. to all. [Principle]"


@pytest.fixture(scope="module")
def model(model_folder):
    return policies.language_model(model_folder, max_new_tokens=4)


def turns(*texts):
    return [{"role": ("user", "assistant")[i % 2], "content": x} for i, x in enumerate(texts)]


def critics_ids(data, column):
    seen = Privileged(data, column).prompts(np.arange(1))
    return seen.tokens[0][seen.mask[0]].tolist()


@pytest.mark.parametrize(
    ("prompt", "sent", "informed"),
    [
        ("Q\n", f"Q\n\n{BOX}", f"Q\n\nReference answer: 7\n\n{BOX}"),
        (f"Q {BOX}\n", f"Q {BOX}\n", f"Q\n\nReference answer: 7 {BOX}\n"),
        (f"Q{BOX}", f"Q{BOX}", f"Q\n\nReference answer: 7\n\n{BOX}"),
        (
            turns(BOX, "A", "Q", "So"),
            turns(BOX, "A", f"Q\n\n{BOX}", "So"),
            turns(BOX, "A", f"Q\n\nReference answer: 7\n\n{BOX}", "So"),
        ),
    ],
)
def test_the_instruction_comes_once_and_last_after_any_answer(model, prompt, sent, informed):
    rows = [{"prompt": prompt, "answer": "7"}]
    task = tasks.TextTask(json.loads(json.dumps(rows)), instruction=BOX)
    data = Encoded(task, task.rows, model)
    assert data.tokens[0].tolist() == model.tokenizer.encode(sent)
    assert critics_ids(data, "answer") == model.tokenizer.encode(informed)
    assert (data.rows, task.describe()["instruction"]) == (rows, BOX)


def test_an_instruction_needs_a_users_message():
    rows = [{"prompt": [{"role": "system", "content": "Hi"}], "answer": "1"}]
    with pytest.raises(InputError, match="row 1 has no user's message"):
        tasks.TextTask(rows, instruction=BOX)
    with pytest.raises(InputError, match="instruction must be text"):
        tasks.TextTask(rows, instruction=[BOX])


def test_the_data_command_counts_the_instructions_tokens(model_folder, tmp_path, capsys):
    (tmp_path / "a.csv").write_text("prompt,answer\nQ,1\nLonger,2\n")
    words = f"data {tmp_path}/a.csv --model {model_folder} --max-prompt-tokens 6"
    for more, rows in (("", 2), ("--instruction Box", 1)):
        assert main([*words.split(), *more.split()]) == 0
        assert capsys.readouterr().out.count("\n") == rows


class Referee:
    """A judge for whom a criterion is met if the response holds its first word."""

    settings, _is_remote = {"judge": "referee"}, False

    def _ask(self, questions, verdicts):
        shown = [json.loads(question.split("\n\n")[1]) for question in questions]
        return [float(x["criterion"].split()[0] in x["response"]) for x in shown]


def test_openrubrics_gives_prompts_for_the_judge_and_the_critic(model, tmp_path):
    record = {"instruction": "A poem", "rubric": RUBRIC, "source": "chat"}
    record |= {"response_a": "Aa", "response_b": "Bb", "winner": "response_a"}
    (tmp_path / "a.jsonl").write_text(json.dumps(record))
    task = tasks.from_file(tmp_path / "a.jsonl", [rewards.rubric(Referee())])
    wanted = ["Rhymes. [Hard Rule]", "Is short. [Principle]", "Is kind:\n   1. to all. [Principle]"]
    assert [x["criterion"] for x in task.rows[0]["rubrics"]] == wanted
    assert "split into their listed criteria" in " ".join(task.notes)
    data = Encoded(task, task.rows, model)
    assert data.tokens[0].tolist() == model.tokenizer.encode(turns("A poem"))
    system = {"role": "system", "content": f"Rubric for the response:\n{RUBRIC}"}
    assert critics_ids(data, "rubric") == model.tokenizer.encode([system, *turns("A poem")])


@pytest.mark.parametrize(
    ("columns", "score"),
    [
        (
            {"rubric": "1. a [Hard Rule]\n2. b [Principle]\n3. x [Principle]\n4. y [Principle]"},
            2 / 3,
        ),
        ({"rubric": "1. x [Hard Rule] 2. a [Hard Rule] 3. b [Principle]"}, 3 / 4),
        ({"rubrics": "1) a is 3. So\n2) x\n3) y"}, 1 / 3),
        ({"Rubric": "- a\n- x"}, 1 / 2),
        ({"rubric": "  1. a\n  2. x"}, 1 / 2),
        ({"rubric": "  - a\n  - x"}, 1 / 2),
        ({"rubric": "1. a [HARD RULE] 2. x [PRINCIPLE]"}, 1 / 2),
        ({"rubric": "- x has:\n1. y\n2. y\n- a\n- b"}, 2 / 3),
        ({"rubric": "a must be:\n1. x\n2. y"}, 1),
        ({"rubric": "x and a"}, 0),
        ({"rubrics": '[{"criterion": "a", "points": 1}, {"criterion": "x", "points": 4}]'}, 1 / 5),
        ({"rubric": "x", "rubrics": [{"criterion": "a", "points": 1}]}, 1),
        ({"rubric": " "}, None),
    ],
)
def test_a_rubric_in_text_is_scored_by_its_items(columns, score):
    rows = [{"prompt": "Q", "completion": "a b"} | columns]
    graded = evaluate_completions(rows, [rewards.rubric(Referee())], progress=False)
    assert graded.rows[0]["reward"] == pytest.approx(score)
