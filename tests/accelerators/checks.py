"""What the programs must not do. Each function lists the faults that it finds.

The checks read the compiled programs and XLA's list of their launches.

A decoded token must not have:
- more than one launch, a wait for the host, or an inner loop;
- a copy as large as a layer's cache;
- a gather of the logits, or any collective that docs/accelerators.md does not list.

A micro-batch must not have:
- a float32 collective of more than 16 MB, or any collective across `data`;
- a second forward pass of attention, unless memory forces one.

Neither program may have:
- an array of shape `[tokens, vocabulary]`, or attention scores of shape `[length, length]`;
- a collective inside a graph's loop;
- involuntary rematerialisation, which is XLA's warning that it gathers a whole array only to split
  it another way.

Under `--deterministic`, neither the sampler nor the update's layers may have a write that is turned
into a sort or a loop.
"""

import collections
import math
from collections.abc import Iterable, Iterator
from typing import Any

import jax.extend
import thunks
from cases import NEW, PROMPT, Case
from hlo import Instruction, Module, Shape

from jaxrl_llm.policies import running

_NO_COPY = ("parameter", "get-tuple-element", "tuple", "bitcast", "while", "call", "conditional")
_IN_PLACE = ("scatter", "dynamic-update-slice")


def _writes_in_place(program: Module, x: Instruction, size: int) -> bool:
    parts = [x, *program.inside(x, fused=True)]
    large = {y.opcode for y in parts if any(shape.size >= size for shape in y.shapes)}
    return large <= {"fusion", *_NO_COPY, *_IN_PLACE}


def cache_copies(case: Case, sampler: Module) -> list[str]:
    """Any result in the decoding loop as large as one layer's keys."""
    size = case.slots * NEW * case.config.kv_heads * case.config.head_dim // case.axis("tensor")
    loops = sampler.loops("decoding")
    return [str(x) for loop in loops for x in loop if not _writes_in_place(sampler, x, size)]


def decoding_collectives(case: Case, sampler: Module) -> list[str]:
    """More than 2 for a dense layer or 4 for an expert layer, and a few for the token.

    Those are the test whether to go on and, with a tensor axis, the embedding and the choice.
    """
    in_layers = 2 * (case.axis("tensor") > 1) + 2 * (case.axis("expert") > 1)
    allowed = in_layers * case.config.layers + 1 + 2 * (case.axis("tensor") > 1)
    loops = ([str(x) for x in loop if x.is_collective] for loop in sampler.loops("decoding"))
    return [x for loop in loops if len(loop) > allowed for x in loop]


def gathered_logits(case: Case, sampler: Module) -> list[str]:
    """A collective of half as many numbers as a device has logits, or more."""
    size = case.slots * case.config.vocab_size // case.axis("tensor") // 2
    collectives = (x for loop in sampler.loops("decoding") for x in loop if x.is_collective)
    return [str(x) for x in collectives if any(shape.size >= size for shape in x.shapes)]


def loops_in_decoding(case: Case, sampler: Module) -> list[str]:
    """As one over experts or pages would be. Each turn of one waits for the host."""
    return [str(x) for loop in sampler.loops("decoding") for x in loop if x.opcode == "while"]


def launches_in_a_token(sampler: Module) -> list[str]:
    """What the host launches for a token, unless that is one graph or the loop is in a graph."""
    names = {x.name for x in sampler.instructions if x.source.endswith("decoding/while")}
    loops = [x for x in sampler.thunks.walk() if x[0].kind == "kWhile" and x[0].name in names]
    assert len(loops) == len(sampler.loops("decoding"))
    bodies = ([x.kind for x in loop.parts] for loop, in_graph in loops if not in_graph)
    return [kind for body in bodies if body != [thunks.GRAPH] for kind in body]


def collectives_in_a_graphs_loop(program: Module) -> list[str]:
    """CUDA refuses such a graph."""
    held = (x for x, in_graph in program.thunks.walk() if in_graph)
    inside = (y for x in held if x.kind in ("kWhile", "kConditional") for y, _ in x.walk())
    return [x.kind for x in inside if x.kind.startswith(("kAll", "kReduceScatter", "kCollective"))]


def sorted_writes(program: Module, instructions: Iterable[Instruction]) -> list[str]:
    """Any sort, or a loop that writes one row at a time, which may stand in for a scatter.

    The one sort that is allowed is a router's choice among its experts.
    """
    own = [y for x in instructions for y in (x, *program.inside(x, fused=True))]
    sorts = [x for x in own if x.opcode == "sort" or "DeviceRadixSort" in x.text]
    loops = [x for x in own if x.opcode == "while" and "scatter" in x.source.rpartition("/")[2]]
    return [str(x) for x in sorts + loops if not x.source.endswith("experts/top_k")]


def loops_over_layers(update: Module) -> list[Instruction]:
    """Forward and backward. They are the loops of a micro-batch that call cuDNN."""
    loops = (x for loop in update.loops("micro_batches") for x in loop if x.opcode == "while")
    found = [x for x in loops if any("fmha" in y.text for y in update.inside(x))]
    assert found
    return found


def _collectives_of_a_micro_batch(update: Module) -> Iterator[Instruction]:
    return (x for loop in update.loops("micro_batches") for x in loop if x.is_collective)


def float32_collectives(case: Case, update: Module) -> list[str]:
    """Of more than 16 MB."""
    return [
        str(x)
        for x in _collectives_of_a_micro_batch(update)
        if sum(shape.bytes for shape in x.shapes if shape.dtype == "f32") > 16e6
    ]


def across_the_data_axis(case: Case, update: Module) -> list[str]:
    """Any collective of floats in a micro-batch that joins two replicas."""
    each = math.prod(case.mesh.values()) // case.axis("data")
    return [
        str(x)
        for x in _collectives_of_a_micro_batch(update)
        if any("f" in shape.dtype for shape in x.shapes)
        and any(len({place // each for place in group}) > 1 for group in x.groups)
    ]


def involuntary_rematerialisation(compilers_log: str) -> list[str]:
    return [x[:400] for x in compilers_log.splitlines() if "nvoluntary full remat" in x]


def _equations(jaxpr: Any) -> Iterator[Any]:
    """Without the kernels whose results nothing reads, which JAX leaves for XLA to remove."""
    read = set(map(id, jaxpr.outvars))
    for equation in reversed(jaxpr.eqns):
        if read.isdisjoint(map(id, equation.outvars)):
            continue
        read.update(map(id, equation.invars))
        yield equation
        if equation.primitive.name != "pallas_call":
            for inner in jax.extend.core.jaxprs_in_params(equation.params):
                yield from _equations(inner)


def traced_shapes(case: Case, name: str) -> list[Shape]:
    """For a program that cannot be compiled. Outside a kernel's caller they span all devices."""
    results = (x.aval for eq in _equations(case.traced[name].jaxpr.jaxpr) for x in eq.outvars)
    return [Shape(str(x.dtype), x.shape) for x in results if hasattr(x, "shape")]


def traced_kernels(case: Case, name: str) -> list[str]:
    equations = _equations(case.traced[name].jaxpr.jaxpr)
    calls = (x.params for x in equations if x.primitive.name == "pallas_call")
    return [x["name"] or x["jaxpr"].debug_info.func_src_info for x in calls]


def compiled_kernels(update: Module) -> list[str]:
    calls = (x for loop in update.loops("micro_batches") for x in loop if x.opcode == "custom-call")
    return [x.text.partition("custom_call_target=")[2].partition(",")[0] for x in calls]


def second_attention_pass(case: Case, kernels: list[str]) -> list[str]:
    """More forward calls than backward ones, though a layer's outputs had room to be kept."""
    calls = collections.Counter(
        "backward" if "Backward" in name or "dkv" in name else "forward"
        for name in kernels
        if "fmha" in name or "splash_mha_fwd" in name or "splash_mha_dkv" in name
    )
    room = case.row, case.axis("tensor"), case.sizes.device_bytes or 0
    passes = 2 if running.recomputed(case.config, "bfloat16", *room)[0] is True else 1
    passes += case.exact_kl  # the reference's
    return [] if calls["forward"] == passes * calls["backward"] > 0 else [str(calls)]


def whole_logits(case: Case, shapes: Iterable[Shape], rows: int = 1) -> list[str]:
    """An array with the vocabulary, or a device's part of it, for every token of `rows` rows."""
    part = case.config.vocab_size // case.axis("tensor")
    sizes = {*range(part, part + 256), *range(case.config.vocab_size, case.config.vocab_size + 512)}
    wide = {x for x in shapes if sizes & set(x.dims)}
    return [str(x) for x in wide if x.size // max(x.dims) >= NEW * rows]


def square_scores(case: Case, shapes: Iterable[Shape]) -> list[str]:
    """An array of floats with two axes that each have the length of a text or of a row."""
    lengths = {*range(NEW, NEW + PROMPT + 1), *range(case.row, case.row + 512)}
    floats = {x for x in shapes if "f" in x.dtype}
    return [str(x) for x in floats if sum(size in lengths for size in x.dims) > 1]
