"""Plans, through the real TPU compiler where it is installed."""

import dataclasses
import importlib.util
import json
import os
import re
import subprocess
import sys

import jax
import numpy as np
import pytest
import tiny

from jaxrl_llm import methods, plan, plans
from jaxrl_llm._stats import bytes_of
from jaxrl_llm.cli import main
from jaxrl_llm.models import Config
from jaxrl_llm.models.architecture import AttentionLayer, DeltaLayer
from jaxrl_llm.models.huggingface import tensors
from jaxrl_llm.models.kernels.choice import for_platform
from jaxrl_llm.planning import chips, estimates, footprint
from jaxrl_llm.planning.programs import Step
from jaxrl_llm.policies import LanguageModel, running
from jaxrl_llm.step.sizes import Sizes, Target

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


@pytest.fixture
def four_chips(monkeypatch):
    """Simulated CPU devices stand in for the slice's, so that nothing needs the TPU compiler."""
    monkeypatch.setattr(plans, "devices_of", lambda name: jax.devices()[:4])


def test_8000_tokens_lower_for_a_tpu_with_no_square_and_no_whole_logits():
    """The shapes are those of whole arrays, before the compiler spreads them over the mesh."""
    config, mesh = Config.from_hugging_face(CONFIG), {"expert": 2, "tensor": 2}
    options = {"dtype": "bfloat16", "attention": "splash", "shapes": "fixed", "stop_ids": (0,)}
    options |= {"max_prompt_tokens": 1000, "max_new_tokens": 7000}
    policy = LanguageModel(params=tensors.shapes(config), config=config, **options)
    step = Step(methods.dr_grpo(prompts=2, group=2), policy, 1)
    with jax.default_matmul_precision("default"):  # splash refuses float32 products in bfloat16
        sizes = dataclasses.replace(Sizes.on_devices(2, None, mesh), target=Target("tpu", 2**34))
        programs = step.traced(sizes)
        texts = [x.lower(lowering_platforms=("tpu",)).as_text() for _, x in programs]
    assert ["tpu_custom_call" in text for text in texts] == [True, True]
    shapes = {x for text in texts for x in re.findall(r"tensor<((?:\d+x)+)", text)}
    widths = [sorted(map(int, shape.split("x")[:-1])) for shape in shapes]
    assert any(x[-1] == 151_936 for x in widths)
    assert [x for x in widths if len(x) > 1 and x[-2] >= 3500] == []
    head, attention, experts = 151_936 * 256 / 2, 256 * 12 * 128 / 2, 4 * 3 * 256 * 256 / 4
    state = footprint.on_a_chip(step.state, {"data": 1, "fsdp": 1} | mesh)
    assert state == pytest.approx(12 * 2 * (head + attention + experts), rel=1e-3)


def test_delta_layers_and_windows_lower_for_a_tpu():
    rope, mesh = Config.rope, {"data": 1, "fsdp": 2, "expert": 1, "tensor": 2}
    pattern = DeltaLayer(2, 2, 128, 128, 4), AttentionLayer(rope, 512), AttentionLayer(rope)
    sizes = {"layers": 3, "experts": 0, "active_experts": 0, "vocab_size": 1024}
    config = dataclasses.replace(Config.from_hugging_face(CONFIG), pattern=pattern, **sizes)
    options = {"dtype": "bfloat16", "attention": "splash", "shapes": "fixed", "stop_ids": (0,)}
    options |= {"max_prompt_tokens": 1000, "max_new_tokens": 3000}
    policy = LanguageModel(params=tensors.shapes(config), config=config, **options)
    step = Step(methods.dr_grpo(prompts=2, group=2), policy, 1)
    with jax.default_matmul_precision("default"):
        sizes = dataclasses.replace(Sizes.on_devices(2, None, mesh), target=Target("tpu", 2**34))
        for _, traced in step.traced(sizes):
            assert "tpu_custom_call" in traced.lower(lowering_platforms=("tpu",)).as_text()


@pytest.mark.parametrize("kind", ["v5e", "h100"])
def test_the_estimate_grows_with_the_slots_as_the_real_caches_do(kind):
    """A TPU pads heads of 64 to 128, a window cuts a cache short, and a delta layer has a state."""
    chip, rope = (chips.TPUS | chips.GPUS)[kind], Config.rope
    pattern = DeltaLayer(2, 2, 128, 128, 4), AttentionLayer(rope, 512), AttentionLayer(rope)
    sizes = {"layers": 3, "experts": 0, "active_experts": 0, "vocab_size": 1024, "head_dim": 64}
    config = dataclasses.replace(Config.from_hugging_face(CONFIG), pattern=pattern, **sizes)
    options = {"dtype": "bfloat16", "attention": for_platform(chip.platform, "bfloat16")}
    options |= {"max_prompt_tokens": 1001, "max_new_tokens": 3000}
    policy = LanguageModel(params=tensors.shapes(config), config=config, **options)
    step = Step(methods.dr_grpo(prompts=8, group=16), policy, 1)

    def estimated_and_real(groups):
        prompts, key = tiny.prompts(*[[1] * 1001] * 8), jax.random.key(0)
        sampler = running.sampler(policy, prompts, key, 16, False, 16 * groups, chip.platform)
        estimate = estimates.memory(step, estimates.Layout({"data": 1}, 1, groups), chip)
        return np.array([estimate["sampler"], bytes_of(jax.eval_shape(sampler.start).caches)])

    estimated, real = estimated_and_real(8) - estimated_and_real(4)
    assert estimated == pytest.approx(real, rel=1e-6)

    def with_carry(**settings):
        step = Step(methods.dr_grpo(prompts=4, group=16, carry=4, **settings), policy, 1)
        found = estimates.memory(step, estimates.Layout({"data": 1}, 1, 8), chip)
        return np.array([found["sampler"], found["update"]])

    cache = estimated_and_real(8)[1]
    assert with_carry(keep_cache=True) - with_carry() == pytest.approx([0, cache])
    assert with_carry(keep_cache=True, lag=1) - with_carry(lag=1) == pytest.approx(
        [2 * cache, 3 * cache]
    )


@pytest.mark.parametrize(
    ("words", "status", "message"),
    [
        ("--topology 4x4", 2, "as in v5e:4x4"),
        ("--topology h100:12", 2, "h100:12 is not whole nodes"),
        ("--topology h100:16 --mesh fsdp=8", 2, "has 8 devices and h100:16 has 16"),
        ("--topology h100:8 --attention splash", 2, "does not run on h100:8 in bfloat16"),
        ("--topology h100:8 --mean-new-tokens 9999", 2, "from 1 to max_new_tokens (1024)"),
        ("--topology v5e:2x2 --mesh tensor=4", 2, "2 key-value heads do not divide"),
        ("--topology v5e:2x2 --mesh data=4", 1, "Does not fit in 15.75 GiB a device.\nFound no"),
        ("--topology t4:1", 2, "no figures for the chip 't4'"),
        ("--topology v5e-8", 2, "v5e-8 is v5e:2x4"),
        ("--topology v5e:1x1 --no-compile", 1, "Should not fit in 15.75 GiB a device.\nFound no"),
        ("--topology v5e:4x4 --prompts 3", 1, "divides the prompts and the model"),
    ],
)
def test_a_plan_says_what_cannot_work(four_chips, tmp_path, capsys, words, status, message):
    (tmp_path / "config.json").write_text(json.dumps(CONFIG | {"hidden_size": 65_536}))
    try:
        assert main(["plan", "--model", str(tmp_path), *words.split()]) == status
    finally:
        jax.config.update("jax_enable_compilation_cache", True)
    assert message in "".join(capsys.readouterr())


def test_a_plan_compiles_each_stage_of_the_step(four_chips, model_folder):
    options = {"mesh": {"fsdp": 4}, "policy_options": {"dtype": "float32"}, "progress": False}
    sizes = {"max_prompt_tokens": 4, "max_new_tokens": 4, "prompts": 4, "minibatches": 1}
    (made,) = plan("ppo", model_folder, "v5e:2x2", kl_coef=0.1, **options, **sizes)
    assert list(made.memory) == ["sampler", "reference", "critic", "update"]
    assert made.fits
    assert min(made.memory.values()) > made.state


def test_a_plan_without_the_compiler_is_an_estimate_and_changes_nothing(model_folder):
    code = """
import os, sys
sys.modules["libtpu"] = None  # as if it were not installed
import jax, jaxrl_llm
before = dict(os.environ), jax.config.jax_platforms
print(*jaxrl_llm.plan("grpo", sys.argv[1], "v5e:2x2", steps=1000))
changed = {k: x for k, x in os.environ.items() if "TPU" in k and before[0].get(k) != x}
print(changed, jax.config.jax_platforms == before[1])
"""
    environment = {k: x for k, x in os.environ.items() if k != "JAX_PLATFORMS"}
    environment["TPU_WORKER_ID"] = "3"
    command = [sys.executable, "-c", code, model_folder]
    said = subprocess.run(command, env=environment, capture_output=True, text=True, check=True)
    assert 'only estimated. On Linux, pip install "jax[tpu]" adds one' in said.stderr
    assert re.search(
        r"Memory, estimated:\n.*Should fit.*at least.*hours for the run", said.stdout, re.S
    )
    assert said.stdout.endswith("\n{} True\n")
