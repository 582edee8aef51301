"""Both programs lower with their kernels. This needs no compiler, so it runs with every JAX."""

import dataclasses
from functools import partial

import checks
import jax
import pytest
from cases import DENSE, SHAPES, SPARSE, Case

from jaxrl_llm.models import layout
from jaxrl_llm.run.lane_groups import LaneGroup
from jaxrl_llm.sweeps.lanes import LaneCompiler

pytestmark = pytest.mark.filterwarnings("error:The .PU kernel")
MIXED, EXPERTS = {"data": 2, "fsdp": 2, "tensor": 2}, {"fsdp": 2, "expert": 2, "tensor": 2}


@pytest.mark.parametrize("mesh", [{"data": 1}, {"tensor": 2}], ids=["one H100", "tensor=2"])
@pytest.mark.parametrize("shape", SHAPES)
def test_both_programs_lower_for_a_gpu_with_their_kernels(shape, mesh):
    case = Case(f"h100:{max(mesh.values())}", SHAPES[shape], mesh, triton=False)
    sampler, update = (
        case.traced[name].lower(lowering_platforms=("cuda",)).as_text()
        for name in ("sampler", "update")
    )
    assert r"\22is_paged_attention\22: true" in sampler
    assert "__cudnn$fmhaSoftmaxBackward" in update
    assert (r"\22sliding_window_length\22: 1024" in update) == (shape == "Gemma 3")
    for program in (sampler, update):
        assert ("mosaic_gpu" in program) == (shape == "experts")
        assert "triton" not in program


@pytest.mark.parametrize(
    ("config", "mesh"),
    [(DENSE, MIXED), (SPARSE, EXPERTS), (SHAPES["Gemma 3"], MIXED)],
    ids=["dense", "experts", "Gemma 3"],
)
def test_both_programs_lower_for_a_tpu_with_their_kernels(config, mesh):
    case = Case("v5e:2x4", config, mesh)
    for program, kernel in (("sampler", "paged"), ("update", "splash")):
        lowered = case.traced[program].lower(lowering_platforms=("tpu",))
        assert "tpu_custom_call" in lowered.as_text()
        kernels = " ".join(checks.traced_kernels(case, program))
        assert kernel in kernels
        assert ("gmm" in kernels) == bool(case.config.experts)
        shapes = checks.traced_shapes(case, program)
        assert checks.whole_logits(case, shapes, case.sizes.data_shards) == []
        assert checks.square_scores(case, shapes) == []
    assert checks.second_attention_pass(case, checks.traced_kernels(case, "update")) == []


@pytest.mark.parametrize("topology", ["h100:8", "v5e:2x4"])
@pytest.mark.parametrize(
    ("config", "mesh"),
    [(DENSE, {"data": 2, "tensor": 2}), (SPARSE, {"expert": 2, "tensor": 2})],
    ids=["dense", "experts"],
)
def test_a_sweeps_sharded_lanes_lower_with_the_same_kernels(topology, config, mesh):
    case, on_gpus = Case(topology, config, mesh, triton=False), topology == "h100:8"
    parts = layout.in_parts(mesh, case.devices or jax.devices())
    lanes = partial(LaneCompiler, program=LaneGroup.of_one(case.step.method, {}), width=4)
    traced = case.trace(dataclasses.replace(case.sizes, mesh=parts), lanes)
    sampler, update = (
        traced[name].lower(lowering_platforms=("cuda" if on_gpus else "tpu",)).as_text()
        for name in ("sampler", "update")
    )
    assert (r"\22is_paged_attention\22: true" if on_gpus else "tpu_custom_call") in sampler
    assert ("__cudnn$fmhaSoftmaxBackward" if on_gpus else "tpu_custom_call") in update
    assert ("mosaic_gpu" in update) == (on_gpus and config is SPARSE)
