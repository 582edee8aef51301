"""Plans of sweeps, by the estimate. `tests/accelerators` holds that to the compiler."""

import itertools
import json
import math

import jax
import pytest

from jaxrl_llm import plan
from jaxrl_llm.cli import main
from jaxrl_llm.planning.lanes import Batching

LAYERS, WIDTH, MLP, KEYS = 4, 3584, 18_944, 512
CONFIG = {
    **{"model_type": "qwen2", "vocab_size": 1024, "hidden_size": WIDTH, "intermediate_size": MLP},
    **{"num_hidden_layers": LAYERS, "num_attention_heads": 28, "num_key_value_heads": 4},
    "max_position_embeddings": 4096,
}
BASE = 2 * LAYERS * WIDTH * (2 * WIDTH + 2 * KEYS + 3 * MLP)  # bytes of the layers' matrices
PER_RANK = 4 * LAYERS * (4 * WIDTH + 2 * (WIDTH + KEYS) + 3 * (WIDTH + MLP))  # bytes of adapters


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    (folder / "config.json").write_text(json.dumps(CONFIG))
    return folder


def test_lanes_share_the_base_and_the_largest_rank_is_counted(folder):
    options = {"mesh": {"tensor": 4}, "compile": False, "progress": False, "steps": 10}
    (made,) = plan("rloo", folder, "h100:8", grid={"lora_rank": [4, 64]}, seeds=6, **options)
    assert (made.lanes, made.lanes_at_once, made.batches) == (12, 6, 2)
    # Each of three lanes has its adapters and Adam's moments, beside the starting adapters.
    assert made.state == pytest.approx(BASE / 4 + (3 * 3 + 1) * 64 * PER_RANK, rel=0.01)

    less = {"lora_rank": 64, "seeds": 6, "memory_gb": 0.999 * max(made.memory.values()) / 1e9}
    (cut,) = plan("rloo", folder, "h100:8", **less, **options)
    assert (cut.lanes_at_once, cut.batches, cut.fits) == (4, 2, True)
    assert 2 / 3 < cut.seconds["sampler"] / made.seconds["sampler"] < 1


def test_the_command_takes_a_sweeps_methods_grid_and_seeds(folder, capsys):
    words = f"rloo remax --model {folder} --grid rloo:lr=1e-6,1e-5 --seeds 3 --max-lanes 4"
    try:
        assert main(["plan", *words.split(), "--topology", "h100:8", "--no-compile"]) == 0
    finally:
        jax.config.update("jax_enable_compilation_cache", True)
    said = capsys.readouterr().out
    assert "method=rloo: 6 lanes in 2 batches of 4, with 1 on each of 4 parts of 1 device" in said
    assert "method=remax: 3 lanes in 1 batch of 3" in said
    assert said.endswith("Sweep with: --mesh data=1 --max-lanes 4\n")


def test_batches_hold_every_lane_within_the_limits():
    sizes = range(1, 20), (1, 2, 4, 8), (1, 2, 4), (1, 2, 5), (None, 4, 7)
    for lanes, parts, hosts, fitting, max_lanes in itertools.product(*sizes):
        width, on_a_part, batches = Batching.of(lanes, parts, hosts, fitting, max_lanes)
        assert batches == math.ceil(lanes / width)
        assert width <= (max_lanes or width)
        assert on_a_part <= fitting
        assert width % on_a_part == 0
        assert width // on_a_part <= parts
        if not max_lanes:
            assert batches == math.ceil(lanes / (parts * fitting))
