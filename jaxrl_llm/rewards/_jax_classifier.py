"""Run a reward model on the library's own decoder, in packed rows over a mesh.

The weights are sharded over the largest number of the mesh's devices that divides the model's
width, whatever the mesh's axes are. A width of 576 on 128 devices gives two copies of 64 shards.

Texts are packed into one row for each device. A longer text widens the rows of that call to the
next power of 2, and each new width is compiled once. As in transformers, the score is read at the
last token that is not the config's `pad_token_id`.

This needs no torch. If torch is installed, transformers imports it with the tokenizer, but nothing
runs in it.
"""

import dataclasses
import math
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import Mesh, NamedSharding

from jaxrl_llm import hosts
from jaxrl_llm.errors import InputError, Outage, require
from jaxrl_llm.models import Config, Decoder, families, frozen, layout
from jaxrl_llm.models.decoder import read_packed
from jaxrl_llm.models.huggingface import peft, stored, tensors, weights
from jaxrl_llm.models.kernels import choice
from jaxrl_llm.models.segments import Segments

_CPU_ROW, _ACCELERATOR_ROW = 1024, 4096  # tokens that each device reads in one call


def obstacle(model: str | Path, settings: Mapping[str, Any]) -> str | None:
    """Why the decoder cannot run this model, or None if it can. `settings` is its config.json."""
    if peft.has_adapter(model):
        return "It has a PEFT adapter that is not merged."
    try:
        Config.from_hugging_face(settings)
        stored.in_model(model)
    except Outage:
        raise
    except InputError as error:
        return str(error).split(". ")[0].removesuffix(".") + "."  # without the advice for a policy
    return None


class _Rows(NamedTuple):
    """What one call reads: a row for each device, in which texts lie one after another."""

    tokens: np.ndarray
    start: np.ndarray  # of each token's text. Padding starts at its own column
    ends: dict[int, tuple[int, int]]  # the row and column of each text's last token, by its number


def _packed(texts: Sequence[Sequence[int]], rows: int, least_width: int) -> Iterator[_Rows]:
    """Put the texts, longest first, each into the emptiest row that has room for it.

    A row is `least_width` wide, or for a longer text the next power of 2, so few shapes compile.
    """
    waiting = sorted(range(len(texts)), key=lambda i: -len(texts[i]))
    while waiting:
        width = max(least_width, 1 << (len(texts[waiting[0]]) - 1).bit_length())
        tokens = np.zeros((rows, width), np.int32)
        start = np.tile(np.arange(width, dtype=np.int32), (rows, 1))
        used, ends = np.zeros(rows, int), {}
        for i in waiting:
            row = int(used.argmin())
            first, end = int(used[row]), int(used[row]) + len(texts[i])
            if end <= width:
                tokens[row, first:end], start[row, first:end] = texts[i], first
                used[row], ends[i] = end, (row, end - 1)
        yield _Rows(tokens, start, ends)
        waiting = [i for i in waiting if i not in ends]


@partial(jax.jit, static_argnums=0)
def _scores_by_token(decoder: Decoder, params: Any, tokens: Array, start: Array) -> Array:
    """The score `[rows, N]` that a text would get if it ended at each token."""
    segments = Segments(start, jnp.zeros_like(start), jnp.zeros_like(start))
    hidden, _ = decoder.apply(
        {"params": params["decoder"]}, tokens, segments, tokens.shape[1], method=read_packed
    )
    return layout.everywhere((jnp.float32(hidden) * params["score"]).sum(-1))


class JaxClassifier:
    """A model of a supported family with a score head. It reads its weights when it must."""

    by_group = False  # it needs the devices, which are busy while they sample

    def __init__(self, model: str | Path, settings: Mapping[str, Any]) -> None:
        # It has no output head over the vocabulary, and a tied decoder asks for none.
        self._config = dataclasses.replace(Config.from_hugging_face(settings), tied=True)
        self._model, self._pad_id = model, families.text_config(settings).get("pad_token_id")
        self._on_cpu = jax.default_backend() == "cpu"
        self._dtype = "float32" if self._on_cpu else "bfloat16"
        self._shapes = {
            "decoder": jax.tree.map_with_path(self._as_held, tensors.shapes(self._config)),
            "score": jax.ShapeDtypeStruct((1, self._config.width), jnp.float32),
        }
        weights.check_classifier(model, self._config, self._shapes)
        self.context: float = self._config.context
        self.device_bytes = sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(self._shapes))
        self.is_shared = False  # whether the hosts score together
        self._mesh: Mesh | None = None
        self._params: Any = None

    def _as_held(self, path: Any, x: Any) -> jax.ShapeDtypeStruct:
        """A weight in its frozen type. It stays stacked, since a reward model never decodes."""
        name = "/".join(step.key for step in path)
        return jax.ShapeDtypeStruct(x.shape, frozen.type_of(name, self._dtype))

    def _load(self, devices: Sequence[Any]) -> None:
        """Spread the weights over as many of `devices` as divide the model's width."""
        fsdp = math.gcd(len(devices), self._config.width)
        mesh = layout.make_mesh({"data": len(devices) // fsdp, "fsdp": fsdp}, devices)
        if mesh != self._mesh:
            self._mesh = self._params = None  # frees the old copy first
            target = layout.placed_shapes(self._shapes, mesh)
            self._params = weights.load_classifier(self._model, self._config, target)
            self._mesh = mesh

    def load_onto(self, mesh: Mesh | None) -> None:
        """Put the weights on the devices of `mesh`. All hosts must call this together."""
        if mesh is not None:
            devices = sorted(mesh.devices.flat, key=lambda device: device.id)
        else:
            devices = jax.devices() if jax.process_count() > 1 else jax.local_devices()[:1]
        with hosts.together():
            self._load(devices)
        self.is_shared = layout.hosts_of(devices) > 1

    def _up_to_pooled(self, ids: Sequence[int]) -> Sequence[int]:
        """transformers scores the last token that is not `pad_token_id`, or else the first."""
        require(
            max(ids) < self._config.vocab_size,
            f"The tokenizer of {self._model} gave the id {max(ids)}, but the model has only "
            f"{self._config.vocab_size}. Use the tokenizer that belongs to this model.",
        )
        last = max((i for i, token in enumerate(ids) if token != self._pad_id), default=0)
        return ids[: last + 1]

    def _scores(self, encodings: Sequence[Mapping[str, list[int]]]) -> list[float]:
        texts = [self._up_to_pooled(x["input_ids"]) for x in encodings]
        mesh, config = self._mesh, self._config
        assert mesh is not None
        kernel = choice.available(jax.local_devices()[0], self._dtype)
        decoder = Decoder(config, jnp.dtype(self._dtype), kernel=kernel)
        by_row = NamedSharding(mesh, layout.ROWS)
        scores: dict[int, float] = {}
        for rows in _packed(texts, mesh.size, _CPU_ROW if self._on_cpu else _ACCELERATOR_ROW):
            inputs = [
                jax.make_array_from_callback(x.shape, by_row, x.__getitem__)
                for x in (rows.tokens, rows.start)
            ]
            with jax.set_mesh(mesh):
                by_token = np.asarray(_scores_by_token(decoder, self._params, *inputs))
            scores |= {i: float(by_token[end]) for i, end in rows.ends.items()}
        return [scores[i] for i in range(len(texts))]

    def scores(self, encodings: Sequence[Mapping[str, list[int]]]) -> list[float]:
        """A score for each of this host's encoded texts."""
        if self._mesh is None:
            self._load(jax.local_devices()[:1])
        if not self.is_shared:
            return self._scores(encodings)
        shares = hosts.gather(encodings)
        first = sum(len(share) for share in shares[: jax.process_index()])
        return self._scores([x for share in shares for x in share])[first : first + len(encodings)]
