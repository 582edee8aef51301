"""Plans through the real TPU compiler, and the papers' presets, shrunk."""

import importlib.util
import json
import re
import subprocess
import sys

import pytest
import tiny

from jaxrl_llm.cli import main, presets

CONFIG = {
    "model_type": "qwen3_moe",
    "vocab_size": 151_936,
    "hidden_size": 256,
    "moe_intermediate_size": 256,
    "num_experts": 4,
    "num_experts_per_tok": 2,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 128,
    "max_position_embeddings": 8192,
}
PLANNER = """
import json, re, sys
from jaxrl_llm import plan

sizes = {"max_prompt_tokens": 1000, "max_new_tokens": 7000, "prompts": 2, "group": 2}
(made,) = plan("dr-grpo", sys.argv[1], "v5e:2x2", mesh={"expert": 2, "tensor": 2}, **sizes)
texts = [program.compiled.as_text() for program in made._programs]
shapes = {x for text in texts for x in re.findall(r"\\w\\[([\\d,]+)\\]", text)}
print(json.dumps([str(made), made.state, sorted(shapes), ["splash" in text for text in texts]]))
"""


def isolated():
    """A command prefix that takes the network away, so that the TPU library can ask no one.

    It also drops the suite's float32 precision, which splash attention refuses in bfloat16.
    """
    if not importlib.util.find_spec("libtpu"):
        pytest.skip("needs the TPU compiler")
    if subprocess.run("unshare -rn true", shell=True).returncode:
        pytest.skip("needs network namespaces")
    return ["unshare", "-rn", "env", "-u", "JAX_DEFAULT_MATMUL_PRECISION"]


def test_8000_tokens_compile_for_a_tpu_with_no_square_and_no_whole_logits(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(CONFIG))
    output = subprocess.check_output([*isolated(), sys.executable, "-c", PLANNER, tmp_path])
    said, state, shapes, fused = json.loads(output)
    assert re.search(r"with the update +\d\.\d\d GiB\n  Fits in 15.75", said)
    head, attention, experts = 151_936 * 256 / 2, 256 * 12 * 128 / 2, 4 * 3 * 256 * 256 / 4
    assert state == pytest.approx(12 * 2 * (head + attention + experts), rel=1e-3)  # with Adam
    assert fused == [True, True]
    widths = [sorted(map(int, shape.split(","))) for shape in shapes]
    assert any(x[-1] == 151_936 // 2 for x in widths)
    assert [x for x in widths if len(x) > 1 and x[-2] >= 3500] == []


@pytest.mark.parametrize(
    ("words", "status", "message"),
    [
        ("--topology 4x4", 2, "as in v5e:4x4"),
        ("--topology v5e:2x2 --mesh tensor=4", 2, "2 key-value heads do not divide"),
        ("--topology v5e:2x2 --mesh data=4", 1, "Does not fit in 15.75 GiB a chip.\nFound nothing"),
    ],
)
def test_a_plan_says_what_cannot_work(tmp_path, words, status, message):
    (tmp_path / "config.json").write_text(json.dumps(CONFIG | {"hidden_size": 65_536}))
    command = [sys.executable, "-m", "jaxrl_llm", "plan", "--model", tmp_path, *words.split()]
    result = subprocess.run([*isolated(), *command], capture_output=True, text=True)
    assert (result.returncode, message in result.stdout + result.stderr) == (status, True)


@pytest.fixture(scope="module")
def stand_ins(tmp_path_factory):
    """A model that has a thinking format, a reward model, and rows with every preset's columns."""
    import transformers

    folder = tmp_path_factory.mktemp("presets")
    config = tiny.save_model(folder / "lm", "qwen2", num_hidden_layers=1).config
    config.num_labels, config.pad_token_id = 1, 259
    transformers.Qwen2ForSequenceClassification(config).save_pretrained(folder / "rm")
    for name in ("lm", "rm"):
        tiny.save_tokenizer(folder / name, template=tiny.THINKING["qwen3"])
    rubrics = [{"criterion": "Is short", "points": 1}]
    rows = [
        {"question": f"{i}?", "answer": "1", "reference": "one", "rubrics": rubrics}
        for i in range(2)
    ]
    (folder / "rows.json").write_text(json.dumps(rows))
    (folder / "wmt.json").write_text(
        json.dumps([{"translation": {"en": x, "zh": "好"}} for x in "AB"])
    )
    return folder


def shrunk(preset):
    """A preset's arguments, with HERE for the stand-ins' folder."""
    preset = preset | {"steps": 1, "prompts": 2, "mesh": "data=1"}
    if "model" in preset:
        data = "HERE/wmt.json" if "language" in preset else "HERE/rows.json"
        preset = {
            k: x
            for k, x in preset.items()
            if k not in ("split", "data_config", "system", "judge_url")
        }
        preset |= {"model": "HERE/lm", "data": data, "max_new_tokens": 2}
        preset["reward"] = [
            re.sub("model:.*", "model:HERE/rm", x) for x in preset.get("reward", [])
        ]
        preset |= {"judge": "HERE/lm"} if "judge" in preset else {}
    return tuple(presets.words(preset))


# Presets that differ only in their model and data shrink to the same command.
SHRUNK = {shrunk(preset): name for name, preset in presets.PRESETS.items()}


@pytest.mark.parametrize("words", SHRUNK, ids=SHRUNK.get)
def test_a_preset_runs_shrunk(words, stand_ins, tmp_path):
    words = [word.replace("HERE", str(stand_ins)) for word in words]
    assert main(["train", *words, "--out", str(tmp_path)]) == 0
    assert json.loads((tmp_path / "config.json").read_text())["settings"]["method"] == words[0]
    assert json.loads((tmp_path / "metrics.jsonl").read_text())["generated_tokens"] > 0


def test_flags_amend_a_preset(monkeypatch, capsys):
    seen = []
    monkeypatch.setattr("jaxrl_llm.cli.commands.train", seen.append)
    own = "--steps 3 --reward math --set critic-warmup=2 --preset bpco-rubrics"
    assert main(["train", "--preset", "dcpo-7b"]) == main(["train", "ppo", *own.split()]) == 0
    plain, amended = seen
    assert (plain.method, plain.prompts, plain.reward) == ("dcpo", 512, ["signed-math"])
    assert (amended.method, amended.steps, amended.prompts) == ("ppo", 3, 1024)
    assert (amended.reward, amended.set) == (["math"], ["critic_lr=5e-6", "critic-warmup=2"])
    assert main(["train", "--preset", "dcpo"]) == 2
    assert "Unknown preset 'dcpo'. Use one of: bnpo-1.5b" in capsys.readouterr().err
