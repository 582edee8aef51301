"""The sampler and the update, compiled for H100s and TPUs, have none of the faults."""

import checks
import pytest
from cases import DENSE, GEMMA3, SPARSE, Case

MIXED, EXPERTS = {"data": 2, "fsdp": 2, "tensor": 2}, {"fsdp": 2, "expert": 2, "tensor": 2}
CASES = {
    "one H100": Case("h100:1", DENSE, {"data": 1}),
    "one H100, groups of 1": Case("h100:1", DENSE, {"data": 1}, prompts=256, group=1),
    "one H100, experts": Case("h100:1", SPARSE, {"data": 1}),
    "one H100, Mosaic": Case("h100:1", SPARSE, {"data": 1}, triton=False),
    "one H100, Gemma 3": Case("h100:1", GEMMA3, {"data": 1}, triton=False),
    "8 H100s, no tensor axis": Case("h100:8", DENSE, {"data": 2, "fsdp": 4}),
    "8 H100s, narrowing": Case("h100:8", DENSE, MIXED, options={"shapes": "fitted"}),
    "8 H100s, a pool": Case("h100:8", DENSE, MIXED, 128, sample_batch=32),
    "8 H100s, experts": Case("h100:8", SPARSE, EXPERTS),
    "8 H100s, experts on the data axis": Case("h100:8", SPARSE, {"data": 2, "expert": 4}),
    "8 H100s, short of memory": Case("h100:8", DENSE, MIXED, device_bytes=2**29),
    "8 TPUs": Case("v5e:2x4", DENSE, MIXED),
    "8 TPUs, experts": Case("v5e:2x4", SPARSE, EXPERTS),
}
UPDATES = CASES | {"8 H100s, exact KL": Case("h100:8", DENSE, MIXED, exact_kl=True)}
ON_TPUS = [name for name in CASES if "TPU" in name]


def compiled(case, name, capfd):
    """The program, once the checks that both must pass have found nothing."""
    if "h100" not in case.topology and not case.devices:
        pytest.skip("needs the TPU compiler")
    program = case.compile(name)
    shapes = [shape for x in program.instructions for shape in x.shapes]
    assert checks.involuntary_rematerialisation(capfd.readouterr().err) == []
    if program.thunks:
        assert checks.collectives_in_a_graphs_loop(program) == []
    assert checks.whole_logits(case, shapes) == []
    assert checks.square_scores(case, shapes) == []
    return program


@pytest.mark.parametrize("name", CASES)
def test_the_decoding_loop(name, capfd):
    case = CASES[name]
    sampler = compiled(case, "sampler", capfd)
    assert checks.cache_copies(case, sampler) == []
    assert checks.decoding_collectives(case, sampler) == []
    assert checks.gathered_logits(case, sampler) == []
    assert checks.loops_in_decoding(case, sampler) == []
    if sampler.thunks:
        assert checks.launches_in_a_token(sampler) == []


def test_the_sampler_for_a_gpu_calls_the_paged_kernel():
    kernels = checks.traced_kernels(CASES["one H100"], "sampler")
    assert kernels
    assert all(kernel.startswith("paged_attention") for kernel in kernels)


@pytest.mark.parametrize("name", UPDATES)
def test_a_micro_batch(name, capfd):
    case = UPDATES[name]
    update = compiled(case, "update", capfd)
    assert checks.float32_collectives(case, update) == []
    assert checks.across_the_data_axis(case, update) == []
    if name not in ON_TPUS:
        assert checks.second_attention_pass(case, checks.compiled_kernels(update)) == []
