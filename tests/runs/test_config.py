"""`--config`, and the commands that take a teacher, a kept checkpoint or a conversation."""

import io
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import tiny

from jaxrl_llm import InputError, policies, tasks, train
from jaxrl_llm.cli import _parse, config, inputs, main
from jaxrl_llm.errors import printable
from jaxrl_llm.storage.formats import read_lines, read_settings

LETTERS = (
    "def letters(completions, **_):\n    return [sum(map(str.isalpha, x)) for x in completions]"
)


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def flags(toml, words="train"):
    Path("my.toml").write_bytes(toml if isinstance(toml, bytes) else toml.encode())
    words = [*words.split(), "--config", "my.toml"]
    return config.amended(_parse(words), words)


TOML = """
method = "dcpo"
data = 'a file.jsonl'
system = "--be brief"
max-new-tokens = 64
lr = 1e-5
thinking = false
reward = ["math", "brevity"]
stop = "\\n"
mesh = { fsdp = 2, tensor = 2 }

[set]
eps_high = 0.3
smoothing = false
group = 4
"""


@pytest.mark.parametrize("saved", [TOML, b"\xef\xbb\xbf" + TOML.replace("\n", "\r\n").encode()])
def test_a_file_gives_the_same_as_its_flags(saved):
    typed = ["train", "dcpo", "--data", "a file.jsonl", "--system=--be brief", "--stop", "\n"]
    more = "--max-new-tokens 64 --lr 1e-5 --no-thinking --reward math --reward brevity --mesh "
    more += "fsdp=2,tensor=2 --set eps_high=0.3 --set smoothing=False --set group=4"
    assert flags(saved) == _parse([*typed, *more.split(), "--config", "my.toml"])


def test_typed_flags_replace_those_of_the_file_however_each_is_written():
    got = flags(TOML, "train bnpo --thinking --reward bleu --set lr=2 --group 2 --task bandit")
    assert (got.method, got.thinking, got.reward, got.group) == ("bnpo", True, ["bleu"], 2)
    assert (got.lr, got.set) == (None, ["eps_high=0.3", "smoothing=False", "lr=2"])
    assert (got.data, got.task, got.max_new_tokens) == ([], "bandit", 64)


def test_a_flag_wins_even_with_its_usual_value_and_a_files_values_get_their_flags_types():
    got = flags("seed = 3\ntemperature = 2\nheld_out = 4\nlr = '1e-5'", "train --seed 0")
    assert repr((got.seed, got.temperature, got.held_out, got.lr)) == "(0, 2.0, ['4'], 1e-05)"


def test_typed_data_replaces_the_whole_list_and_keeps_its_filter(monkeypatch, capsys):
    mix = {"data": ["a/b", "c/d"], "where": ["level=Level 3,Level 4"]}
    monkeypatch.setattr(config.presets, "flags_of", lambda *_: {"method": "dcpo"} | mix)
    written = "".join(f"{name} = {value}\n" for name, value in mix.items())
    for toml in (written, "preset = 'mix'"):
        for words, wanted in {
            "": (mix["data"], mix["where"]),
            "--where type=x": (mix["data"], ["type=x"]),
            "--data x --data y --where type=x": (["x", "y"], ["type=x"]),
            "--task bandit": ([], []),
            "--data x": (["x"], mix["where"]),
            "--data x --where=": (["x"], [""]),
        }.items():
            got = flags(toml, f"train {words}")
            assert (got.data, got.where) == wanted
            assert ("is not used" in capsys.readouterr().err) == (not got.where)
    assert flags("where = 'level=3'", "plan --topology h100:8 --data x").where == ["level=3"]


def test_a_file_of_ones_own_drops_the_flags_that_only_the_old_data_could_take(capsys):
    Path("mine.jsonl").touch()
    old = "data = 'a/b'\nsplit = 'prefs'\ndata_config = 'zh-en'\nreferences = 'ja.txt'"
    got = flags(old, "train --data mine.jsonl")
    assert (got.split, got.data_config, got.references) == (None, None, None)
    assert "--split=prefs --data-config=zh-en --references=ja.txt is not" in capsys.readouterr().err
    assert flags(old, "train --data c/d").split == "prefs"
    assert flags(old, "train --data en.txt").references == "ja.txt"


@pytest.mark.parametrize("data", ["a.csv", ["a.csv"], ["a.csv", "owner/name"]])
def test_recorded_data_may_be_one_text_or_a_list(data):
    Path("a.csv").touch()
    Path("c.json").write_text(
        json.dumps({"format_version": 1, "settings": {}, "flags": {"data": data}})
    )
    words = ["train", "--config", "c.json"]
    recorded = config.recorded(config.amended(_parse(words), words))["data"]
    assert recorded == [str(Path("a.csv").resolve()), *(["owner/name"] if len(data) == 2 else [])]


def test_a_file_amends_a_preset_and_serves_a_sweep(capsys):
    got = flags("preset = 'bpco-1.5b'\nsteps = 3\nset = ['critic_lr=1']", "train --prompts 8")
    assert (got.method, got.steps, got.prompts, got.max_new_tokens) == ("bpco", 3, 8, 24000)
    assert got.set == ["critic_warmup=15", "critic_lr=1"]
    got = flags(TOML + "[grid]\nb1 = [0.8, 0.9]\nb2 = [0.9]", "sweep --grid lr=1,2 b2=0.5")
    assert (got.methods, got.lr) == (("dcpo",), None)
    assert got.grid == [["b1=0.8,0.9"], ["lr=1,2", "b2=0.5"]]
    assert flags("[grid.dcpo]\nlr = [1, 2]", "sweep").grid == [["dcpo:lr=1,2"]]
    got = flags(f"seed = 3\n{TOML}", "sweep grpo")
    assert (got.methods, got.mesh) == (("grpo",), "fsdp=2,tensor=2")
    assert "sweep does not use seed" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("toml", "message"),
    [
        ("step = 3", r"sets step, which is not a flag\. Did you mean steps"),
        ("eps_high = 0.3", r"goes under \[set\]"),
        ("steps: 3", r"line 1, column 6.*TOML"),
        ("chat = 'yes'", "chat in my.toml must be true or false"),
        ("model = ['a', 'b']", "must be one number or text"),
        ("data = ['a', 3]", "data in my.toml must be text"),
        ("steps = 2.5", "--steps takes a whole number, not 2.5"),
        ("lr = 'fast'", "--lr takes a number"),
        ("track = ['wandb', 'csv']", "--track takes one of tensorboard, wandb, not 'csv'"),
        ("top-k = 1\ntop_k = 2", "twice"),
        ("steps = 3".encode("utf-16"), "not UTF-8"),
    ],
)
def test_a_file_that_cannot_be_used_is_explained(toml, message):
    with pytest.raises(InputError, match=message):
        flags(toml)


@pytest.fixture(scope="module")
def first(model_folder, tmp_path_factory):
    """A run that the command started with relative paths, in a folder of its own."""
    home = tmp_path_factory.mktemp("home")
    (home / "my.py").write_text(LETTERS)
    (home / "data.csv").write_text("question\n" + "\n".join("ABCDEFGH"))
    words = f"train rloo --model {model_folder} --data data.csv --held-out 4 --reward my.py:letters"
    words += " --max-new-tokens 4 --steps 4 --lr 0.03 --mesh data=1 --system Hi --out run"
    words += " --eval-every 1 --keep-best --checkpoint-every 1 --keep-checkpoints 3"
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(home)
        assert main(words.split()) == 0
    return home / "run"


def test_a_runs_config_repeats_it_from_another_folder(first):
    assert (
        main(["train", "--config", str(first / "config.json"), "--steps", "2", "--out", "b"]) == 0
    )
    old, new = (read_lines(x / "metrics.jsonl") for x in (first, Path("b")))
    assert list(map(tiny.untimed, new)) == list(map(tiny.untimed, old[:2]))
    assert read_settings(Path("b")) == read_settings(first) | {"steps": 2}


def test_a_run_without_flags_is_repeated_from_its_settings(first, capsys):
    saved = json.loads((first / "config.json").read_text())
    del saved["flags"]
    Path("old.json").write_text(json.dumps(saved))
    words = ["train", "--config", "old.json", "--mesh", "data=1", "--out", "b", "--steps", "1"]
    for flag, more in {
        "--data": [f"{first.parent}/data.csv", "--held-out", "4"],
        "--reward": [f"{first.parent}/my.py:letters"],
    }.items():
        assert main(words) == 2
        assert f"Add {flag}" in capsys.readouterr().err
        words += [flag, *more]
    assert main(words) == 0
    assert read_settings(Path("b")) == read_settings(first) | {"steps": 1}


def test_a_python_run_on_a_built_in_task_is_repeated_by_the_command():
    task = tasks.bandit()
    train("dcpo", task.policy(), task, steps=2, eps_high=0.3, prompts=1, out="a", progress=False)
    assert main(["train", "--config", "a", "--out", "b"]) == 0
    assert read_settings(Path("b")) == read_settings(Path("a"))


def test_a_sweeps_config_repeats_it():
    words = "sweep rloo --task bandit --steps 2 --grid lr=0.1,0.2 --seeds 2 --out a"
    assert main(words.split()) == main(["sweep", "--config", "a/config.json", "--out", "b"]) == 0
    assert Path("a/results.csv").read_text().count("\n") > 2
    assert read_settings(Path("b")) == read_settings(Path("a"))


def test_any_kept_checkpoint_loads_evaluates_and_exports(first, capsys):
    def weights(model):
        return policies.language_model(model).params["embedding"]

    scores = [line["reward"] for line in read_lines(first / "held_out.jsonl")]
    best = 1 + int(np.argmax(scores[1:]))
    assert np.array_equal(weights(first / "best"), weights(first / f"checkpoints/{best}"))
    assert np.array_equal(weights(first), weights(first / "checkpoints/4"))
    assert not np.array_equal(weights(first), weights(first / "checkpoints/3"))
    assert main(["export", f"{first}/checkpoints/3", "third"]) == 0
    assert np.array_equal(weights("third"), weights(first / "checkpoints/3"))
    words = f"eval --model {first}/best --data {first.parent}/data.csv --out e --limit 2"
    assert main(words.split()) == 0
    recorded = json.loads(Path("e/eval.json").read_text())["settings"]
    assert (recorded["model"], recorded["system"]) == (f"{first}/checkpoints/{best}", "Hi")
    assert recorded["training_seed"] == 0
    assert main(["export", f"{first}/checkpoints/9", "ninth"]) == 2
    assert "has no checkpoint 9. It has the steps [" in capsys.readouterr().err


def test_a_best_checkpoint_that_was_not_kept_is_refused():
    shutil.copytree(Path(__file__).parents[1] / "format_1", ".", dirs_exist_ok=True)
    with pytest.raises(InputError, match="has not kept a best checkpoint"):
        policies.language_model("dcpo/best")


def test_chat_answers_as_generate_does_and_remembers_the_conversation(first, monkeypatch, capsys):
    model = Path("model")
    tiny.save_model(model, "qwen2")
    tiny.save_tokenizer(model)
    policy = policies.language_model(model, max_new_tokens=4)

    def reply(*texts):
        turns = [{"role": ("user", "assistant")[i % 2], "content": x} for i, x in enumerate(texts)]
        return policy.generate([turns], greedy=True)[0][0]

    monkeypatch.setattr("sys.stdin", io.StringIO("\ufeffOne\r\n\nTwo\n/new\nTwo\n"))
    capsys.readouterr()
    assert main(["chat", "model", "--temperature", "0", "--max-new-tokens", "4"]) == 0
    wanted = [reply("One"), reply("One", reply("One"), "Two"), reply("Two")]
    assert wanted[1] != wanted[2]
    assert capsys.readouterr().out == "".join(f"{printable(x)}\n" for x in wanted)

    monkeypatch.setattr("sys.stdin", io.StringIO("One\n"))
    words = "chat model --temperature 0 --max-new-tokens 4 --instruction Go"
    assert main(words.split()) == 0
    instructed = reply("One\n\nGo")
    assert instructed != wanted[0]
    assert capsys.readouterr().out == f"{printable(instructed)}\n"

    monkeypatch.setattr("sys.stdin", io.StringIO("x" * 3000))
    assert main(["chat", "--model", f"{first}/best"]) == 2
    said = capsys.readouterr().err
    assert "--system Hi" in said
    assert "the model has room for 1024" in said


def test_the_command_distils_from_prompts_alone(model_folder, capsys):
    """A teacher that is the starting model has no KL, at whatever temperature."""
    Path("data.csv").write_text("question\nA\nB\n")
    words = f"distill --model {model_folder} --data data.csv --max-new-tokens 4 --steps 1"
    assert main(["train", *words.split()]) == 2
    assert "needs a teacher (--teacher MODEL" in capsys.readouterr().err
    words += f" --teacher {model_folder} --temperature 0.5"
    assert main(["train", *words.split(), "--mesh", "data=1", "--out", "a"]) == 0
    assert abs(read_lines(Path("a/metrics.jsonl"))[0]["kl_teacher"]) < 1e-6
    assert main(["sweep", *words.split(), "--grid", "lr=0.1,0.2", "--out", "b"]) == 0
    assert "kl_teacher" in Path("b/results.csv").read_text()


def test_a_judges_key_is_neither_recorded_nor_carried_to_another_server():
    from jaxrl_llm.cli import config
    from jaxrl_llm.cli.flags import Train

    saved = config.recorded(Train(judge_url="https://a.example/Key123/v1", judge_key_env="KEY"))
    assert saved == {"judge_url": "https://a.example/***/v1", "judge_key_env": "KEY"}
    for server, left in (("a", {"judge_key_env": "KEY"}), ("b", {})):
        assert config.not_replaced(saved, {"judge_url": f"https://{server}.example/v1"}) == left


def test_the_sums_can_hold_out_fewer_and_train_on_the_same_rows():
    whole, fewer = (inputs.task(flags("", f"train {x}"), []) for x in ("", "--held-out 3"))
    assert (fewer.rows, fewer.held_out) == (whole.rows, whole.held_out[:3])
    with pytest.raises(InputError, match="at most 128"):
        inputs.task(flags("", "train --held-out 129"), [])
