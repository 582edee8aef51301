"""A decoded token is one CUDA graph, with no wait for the host inside it and no sort."""

import dataclasses

import checks
import pytest
from cases import DENSE, SHAPES, SPARSE, Case

pytestmark = pytest.mark.filterwarnings("error:The .PU kernel")
ONE, TWO = {"data": 1}, {"tensor": 2}


@pytest.mark.parametrize("triton", [False, True], ids=["cuDNN and Mosaic", "Triton"])
@pytest.mark.parametrize("mesh", [ONE, TWO], ids=["one H100", "tensor=2"])
@pytest.mark.parametrize("shape", SHAPES)
def test_a_token(shape, mesh, triton):
    case = Case(f"h100:{max(mesh.values())}", SHAPES[shape], mesh, triton=triton)
    sampler = case.compile("sampler")
    assert checks.launches_in_a_token(sampler) == []
    assert checks.collectives_in_a_graphs_loop(sampler) == []
    assert checks.loops_in_decoding(case, sampler) == []
    assert checks.cache_copies(case, sampler) == []


@pytest.mark.parametrize(
    "case",
    [
        Case("h100:1", SPARSE, ONE, options={"attention": "plain"}),
        Case("h100:1", DENSE, ONE, options={"top_p": 0.9, "top_k": 50, "shapes": "fitted"}),
    ],
    ids=["plain JAX", "top-p and narrowing"],
)
def test_a_token_that_has_loops_of_its_own(case):
    assert checks.launches_in_a_token(case.compile("sampler")) == []


def test_plain_jax_on_a_mesh_keeps_its_loops_from_the_host():
    sampler = Case("h100:2", SPARSE, TWO, options={"attention": "plain"}).compile("sampler")
    assert set(checks.launches_in_a_token(sampler)).isdisjoint({"kWhile", "kConditional"})
    assert checks.collectives_in_a_graphs_loop(sampler) == []


@pytest.mark.parametrize("triton", [False, True], ids=["cuDNN and Mosaic", "Triton"])
@pytest.mark.parametrize("shape", SHAPES)
def test_a_deterministic_token(shape, triton):
    sampler = Case("h100:1", SHAPES[shape], ONE, triton=triton).compile(
        "sampler", deterministic=True
    )
    assert checks.launches_in_a_token(sampler) == []
    assert checks.sorted_writes(sampler, sampler.instructions) == []


@pytest.mark.parametrize("triton", [False, True], ids=["cuDNN", "Triton"])
def test_a_token_with_drafts_and_a_pool(triton):
    case = Case("h100:1", DENSE, ONE, options={"shapes": "fitted"}, triton=triton, sample_batch=8)
    room = case.step.loops(case.sizes).room
    assert room.drafts
    assert room.pool
    sampler = case.compile("sampler", deterministic=True)
    assert checks.launches_in_a_token(sampler) == []
    assert checks.sorted_writes(sampler, sampler.instructions) == []
    smaller = dataclasses.replace(case, sample_batch=4)  # since the pool holds less than 8 groups
    assert checks.cache_copies(smaller, sampler) == []


def test_a_deterministic_updates_layers():
    update = Case("h100:1", SPARSE, ONE, triton=False).compile("update", deterministic=True)
    assert checks.sorted_writes(update, checks.loops_over_layers(update)) == []
