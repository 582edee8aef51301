"""What train, sweep and eval take from a run that is given as --model."""

import json

import pytest
import tiny

import jaxrl_llm
from jaxrl_llm import policies, tasks
from jaxrl_llm.cli import commands, main
from jaxrl_llm.cli import sweep as sweep_command
from jaxrl_llm.evaluation import evaluate as evaluation
from jaxrl_llm.tasks import limits
from jaxrl_llm.tasks.encoded import Encoded

TAUGHT = {"system": "Be brief", "chat": True, "thinking": False, "stop": ["\nQ:"]}
TAUGHT["instruction"] = "Box it"
UNSET = {"system": None, "instruction": None, "chat": False, "thinking": True, "stop": None}


@pytest.fixture(scope="module")
def parent(model_folder, tmp_path_factory):
    folder = tmp_path_factory.mktemp("parent")
    policy = policies.language_model(model_folder, max_new_tokens=7, thinking=False, stop="\nQ:")
    texts = {"system": "Be brief", "instruction": "Box it"}
    task = tasks.TextTask([{"prompt": "Q", "completion": "A"}], chat=True, **texts)
    jaxrl_llm.train("sft", policy, task, steps=1, prompts=1, mesh=tiny.ONE, out=folder)
    return folder


class Reached(Exception):
    """Holds the policy and the task that a command was about to use."""


@pytest.fixture
def started(parent, tmp_path, monkeypatch):
    def stop_there(*args, **options):
        raise Reached(*args[-2:])

    def start(command, *words, model=parent):
        if command == "sweep":
            words += ("--grid", "lr=0.1")
        with pytest.raises(Reached) as reached:
            main([command, "--model", str(model), "--data", "rows.jsonl", "--out", "out", *words])
        return reached.value.args

    monkeypatch.chdir(tmp_path)
    rows = [{"prompt": "x" * size, "answer": "1"} for size in (5, 1500, 1900)]
    (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    monkeypatch.setattr(evaluation, "evaluate", stop_there)
    for module, name in ((commands, "train_run"), (sweep_command, "Sweeper")):
        monkeypatch.setattr(
            module, name, lambda job, *_, **__: stop_there(job.given_policy, job.task)
        )
    return start


def asked(policy, task):
    settings = policy.describe() | task.describe()
    return {name: settings.get(name) for name in TAUGHT}


@pytest.mark.parametrize("command", ["train", "sweep", "eval"])
def test_a_run_is_asked_as_it_was_trained_unless_flags_say_otherwise(started, capsys, command):
    policy, task = started(command)
    assert asked(policy, task) == TAUGHT
    assert policy.max_new_tokens == (7 if command == "eval" else 1024)
    said = capsys.readouterr().err
    for flag in ("--system 'Be brief'", "--chat", "--no-thinking", r"--stop '\nQ:'"):
        assert flag in said
    assert "--instruction 'Box it'" in said
    assert asked(*started(command, "--instruction", "")) == TAUGHT | {"instruction": None}
    own = started(command, "--system", "Other", "--stop", r"a\n", "--max-new-tokens", "9")
    assert asked(*own) == TAUGHT | {"system": "Other", "stop": ["a\n"]}
    assert own[0].max_new_tokens == 9
    assert asked(*started(command, "--no-inherit")) == UNSET


@pytest.mark.parametrize("recorded", [UNSET, TAUGHT, UNSET | {"chat": True}])
def test_a_run_resumes_with_what_it_was_started_with(started, tmp_path, recorded):
    (tmp_path / "out").mkdir()
    config = {"format_version": 1, "settings": {k: x for k, x in recorded.items() if x is not None}}
    (tmp_path / "out" / "config.json").write_text(json.dumps(config))
    assert asked(*started("train")) == recorded


@pytest.mark.parametrize("command", ["train", "sweep", "eval"])
def test_a_command_mixes_and_filters_its_sources(started, tmp_path, command):
    (tmp_path / "more.csv").write_text("problem,answer,level\nA,2,easy\nB,3,very hard\n")
    _, task = started(command, "--data", "more.csv", "--where", "level?=very hard")
    assert [row["answer"] for row in task.rows] == ["1", "1", "1", "3"]


def test_eval_drops_only_what_the_context_cannot_hold(started, model_folder):
    policy, task = started("eval", model=model_folder)
    data = Encoded(task, task.rows, limits.fitted(policy, task))
    assert [len(x) for x in data.tokens] == [5, 1500]
    assert (data.limit, data.policy.max_new_tokens) == (1500, 2048 - 1500)
