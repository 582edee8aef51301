"""By the compiler's own count, 8 LoRA lanes of a 7B model share one base on 8 H100s."""

import json
import re

import pytest
from hlo import Module

from jaxrl_llm import plan

LAYERS, WIDTH, MLP, KEYS, VOCABULARY = 32, 4096, 14_336, 1024, 32_768
MISTRAL_7B = {
    **{"model_type": "mistral", "num_hidden_layers": LAYERS, "hidden_size": WIDTH},
    **{"intermediate_size": MLP, "num_attention_heads": 32, "num_key_value_heads": 8},
    **{"vocab_size": VOCABULARY, "tie_word_embeddings": False, "sliding_window": None},
    "max_position_embeddings": 32_768,
}
BASE = 2 * 7_248_023_552  # its published count of parameters, in bfloat16
GPUS, LANES, RANK, PROMPTS, GROUP, PROMPT, NEW = 8, 8, 16, 32, 8, 1024, 1024
# In float32. Each projection's adapter has a row for each of its inputs and its outputs.
ADAPTERS = 4 * LAYERS * RANK * (2 * 2 * WIDTH + 2 * (WIDTH + KEYS) + 3 * (WIDTH + MLP))
# What a GPU has of the base's matrices: four in each layer, the embedding and the head.
QKV, GATE_UP = (1, 6, 128, WIDTH), (2, MLP // 8, WIDTH)  # no activation has these shapes
OF_A_LAYER = QKV, GATE_UP, (WIDTH, WIDTH // 8), (WIDTH, MLP // 8)
TABLE = VOCABULARY // 8, WIDTH
VIEWS = ("parameter", "get-tuple-element", "bitcast", "tuple", "while", "conditional", "call")


@pytest.fixture(scope="module")
def planned(tmp_path_factory):
    folder = tmp_path_factory.mktemp("7b")
    (folder / "config.json").write_text(json.dumps(MISTRAL_7B))
    first, *_ = plan(
        *("grpo", folder, f"h100:{GPUS}"),
        **{"grid": {"lr": [1e-5, 1e-4]}, "seeds": LANES // 2, "prompts": PROMPTS, "group": GROUP},
        **{"lora_rank": RANK, "max_prompt_tokens": PROMPT, "max_new_tokens": NEW},
        mesh={"tensor": GPUS},
        policy_options={"shapes": "fixed"},
        progress=False,
    )
    assert first.compiled, 'The CUDA compiler is missing: pip install "jax[cuda13]<0.12"'
    return first


@pytest.fixture(scope="module")
def programs(planned):
    return {x.name: Module(x.compiled.as_text()) for x in planned._programs}


def test_all_the_lanes_fit_at_once(planned):
    assert (planned.lanes_at_once, planned.batches) == (LANES, 1)
    assert list(planned.memory) == ["sampler", "reference", "update"]
    assert max(planned.memory.values()) < planned.limit < 80e9
    caches = LANES * LAYERS * 2 * KEYS * 2 * PROMPTS * (PROMPT + GROUP * NEW) / GPUS
    assert planned.memory["sampler"] > caches


def test_the_gpus_hold_the_base_once_between_them(planned, programs):
    # Each lane has its adapters and Adam's two moments, and the sweep has the starting adapters.
    others = (3 * LANES + 1) * ADAPTERS
    for program in planned._programs:
        given = program.compiled.memory_analysis().argument_size_in_bytes
        assert GPUS * (given - others) == pytest.approx(BASE, rel=0.03)

    for name, program in programs.items():
        held = program.unfused
        shapes = {shape.dims for x in held for shape in x.shapes}
        assert not shapes & {(LANES, *dims) for dims in (QKV, GATE_UP)}, name
        # The loop over layers picks each in turn with a branch, which may copy that one layer.
        branches = (x for x in held if x.opcode == "conditional")
        picked = {y.name for x in branches for y in program.inside(x)}
        made = (x for x in held if x.opcode not in VIEWS and x.name not in picked)
        assert [str(x) for x in made if any(y.dims in OF_A_LAYER for y in x.shapes)] == [], name


def test_a_decoding_step_reads_each_matrix_once_for_all_the_lanes(programs):
    sampler = programs["sampler"]
    (loop,) = sampler.loops("decoding")

    def readers(array):
        for x in loop:
            if x is not array and re.search(rf"%{re.escape(array.name)}[,)]", x.text):
                yield from readers(x) if x.opcode == "bitcast" else [x] * (x.opcode != "tuple")

    given = (x for x in loop if x.opcode == "get-tuple-element" and x.shapes[0].dtype == "bf16")
    matrices = [x for x in given if x.shapes[0].dims in (*OF_A_LAYER, TABLE)]
    assert GPUS * sum(x.shapes[0].bytes for x in matrices) == pytest.approx(BASE, rel=1e-3)
    products = 0
    for matrix in matrices:
        (reader,) = readers(matrix)
        for dot in (x for x in sampler.inside(reader, fused=True) if x.opcode == "dot"):
            assert LANES * PROMPTS * GROUP in dot.shapes[0].dims  # every lane's rows together
            products += 1
    assert products == 4 * LAYERS + 1  # the embedding is only looked up
    assert "while" not in {x.opcode for x in loop}
