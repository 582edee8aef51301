"""Read the text of a compiled program: its instructions, and those that a loop runs."""

import math
import re
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from thunks import Thunk

_COLLECTIVES = ("all-reduce", "all-gather", "reduce-scatter", "all-to-all", "collective-permute")
_INSTRUCTION = re.compile(r"\s+(?:ROOT )?%?\S+ = (.*?) ([a-z][a-z-]*)\(")
_CALLED = re.compile(r"(?:body|condition|calls|to_apply|_computations?)=(\{[^}]*\}|%[\w.-]+)")


class Shape(NamedTuple):
    dtype: str
    dims: tuple[int, ...]

    @property
    def size(self) -> int:
        return math.prod(self.dims)

    @property
    def bytes(self) -> int:
        bits = re.search(r"\d+", self.dtype)
        return self.size * (int(bits[0]) if bits else 8) // 8

    def __str__(self) -> str:
        return f"{self.dtype}{list(self.dims)}"


class Instruction(NamedTuple):
    opcode: str
    shapes: list[Shape]  # of its results
    calls: list[str]
    text: str

    @property
    def name(self) -> str:
        return self.text.partition(" = ")[0].split()[-1].lstrip("%")

    @property
    def source(self) -> str:
        """The JAX operation that it comes from, with its scopes."""
        found = re.search(r'op_name="([^"]*)"', self.text)
        return found[1] if found else ""

    @property
    def is_collective(self) -> bool:
        return self.opcode.removesuffix("-start") in _COLLECTIVES

    @property
    def groups(self) -> list[list[int]]:
        """Of a collective: the sets of places in the flat mesh that exchange data."""
        if found := re.search(r"(?:replica_groups|source_target_pairs)=\{(\{.*?\})\}", self.text):
            return [_numbers(group) for group in re.findall(r"\{(.*?)\}", found[1])]
        if found := re.search(r"replica_groups=\[(.*?)\]<=\[(.*?)\](?:T\((.*?)\))?", self.text):
            groups, shape, order = (_numbers(x or "") for x in found.groups())
            places = np.arange(math.prod(shape)).reshape(shape)
            return (places.transpose(order) if order else places).reshape(groups).tolist()
        mesh = r"replica_groups=mesh\[(.*?)\](?:, device_ids=\((.*?)\))? \{(.*?)\}"
        if found := re.search(mesh, self.text):
            return _along_mesh_axes(*found.groups())
        raise ValueError(f"Cannot read the groups of {self.text:.400}")

    def __str__(self) -> str:
        return f"{self.opcode} {' '.join(map(str, self.shapes))} from {self.source[-100:]}"


def _numbers(text: str) -> list[int]:
    return [int(x) for x in re.findall(r"\d+", text)]


def _along_mesh_axes(axes: str, ids: str | None, used: str) -> list[list[int]]:
    sizes = {name: int(size) for name, size in re.findall(r"'?(\w+)'?=(\d+)", axes)}
    places = np.arange(math.prod(sizes.values()))
    if ids and (found := re.fullmatch(r"\[(.*?)\](?:T\((.*))?", ids)):
        places = places.reshape(_numbers(found[1])).transpose(_numbers(found[2] or "") or None)
    elif ids:
        places = np.array(_numbers(ids))
    along = [list(sizes).index(name.strip("' ")) for name in used.split(",")]
    places = np.moveaxis(places.reshape(*sizes.values()), along, range(-len(along), 0))
    return places.reshape(-1, math.prod(places.shape[-len(along) :])).tolist()


class Module:
    def __init__(self, text: str, thunks: Thunk | None = None) -> None:
        self.thunks = thunks  # on a GPU
        self.computations: dict[str, list[Instruction]] = {}
        for line in text.splitlines():
            if header := re.match(r"(?:ENTRY )?%([\w.-]+) \(.*\{$", line):
                own = self.computations[header[1]] = []
            elif self.computations and (found := _INSTRUCTION.match(line)):
                arrays = re.findall(r"(\w+)\[([\d,]*)\]", found[1])
                shapes = [Shape(dtype, tuple(_numbers(dims))) for dtype, dims in arrays]
                calls = re.findall(r"%([\w.-]+)", " ".join(_CALLED.findall(line)))
                own.append(Instruction(found[2], shapes, calls, line))

    @property
    def instructions(self) -> list[Instruction]:
        return [x for computation in self.computations.values() for x in computation]

    @property
    def unfused(self) -> list[Instruction]:
        """Those whose results are in memory, which the parts of a fusion are not."""
        fused = {name for x in self.instructions if x.opcode == "fusion" for name in x.calls}
        return [x for name, own in self.computations.items() if name not in fused for x in own]

    def inside(self, caller: Instruction, fused: bool = False) -> Iterator[Instruction]:
        """What `caller` runs. The parts of a fusion, which hold no memory, come only if `fused`."""
        if fused or caller.opcode != "fusion":
            for x in (x for name in caller.calls for x in self.computations[name]):
                yield x
                yield from self.inside(x, fused)

    def loops(self, scope: str) -> list[list[Instruction]]:
        """The instructions of each loop directly in the `jax.named_scope` called `scope`."""
        own = (x for x in self.instructions if x.source.endswith(f"{scope}/while"))
        found = [list(self.inside(x)) for x in own if x.opcode == "while"]
        if not found:
            raise LookupError(f"The program has no loop called {scope}.")
        return found
