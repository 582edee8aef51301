"""A floor under a step's seconds, from its arithmetic, its launches and the bytes that it moves.

Nothing is taken to overlap, apart from a product's arithmetic with the reading of its operands. It
is a floor because every kernel is taken to be as efficient as a well-tuned one.

`schedule.py` follows responses of lognormal lengths through the sampler, and they are then packed
as the update would pack them. A prefill counts as a whole row on every device, however few prompts
are in it. Where there are rows to spare, drafts give a response 1.23 tokens a step. On a GPU a
decoded token is one CUDA graph, and with plain attention on a mesh one more for each collective.
"""

import dataclasses
import functools
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import scipy

from jaxrl_llm.errors import require
from jaxrl_llm.models import Config, costs, layout
from jaxrl_llm.models.cache import Room
from jaxrl_llm.planning.chips import GPUS_IN_A_NODE, Chip
from jaxrl_llm.planning.programs import Step
from jaxrl_llm.planning.schedule import Carrying, DecodingSteps, carried_schedule, schedule
from jaxrl_llm.policies import running
from jaxrl_llm.sampling import prefill
from jaxrl_llm.sampling.packing import first_fit
from jaxrl_llm.sampling.room import Limits, Loops
from jaxrl_llm.step import carry
from jaxrl_llm.step.sizes import Sizes, ceil_div

# These are assumptions, and no accelerator has checked them.
_BANDWIDTH_SHARE, _FLOPS_SHARE = 0.8, 0.6  # of a chip's peak rates
_KERNEL_SECONDS = 2e-6  # to start one kernel
_COLLECTIVE_SECONDS = 10e-6  # before its first byte arrives
_GRAPH_SECONDS = 20e-6  # for a GPU's host to launch a token's graph, and learn whether to go on
# The kernels that a layer's forward pass launches, as compiled for an H100.
_DENSE_KERNELS, _EXPERT_KERNELS = 16, 36

# A response's mean drafts in a step that has rows to spare, and the share that are accepted.
# They are those of SmolLM2-135M-Instruct at a temperature of 1.
_USUAL_DRAFTS, _ACCEPTED = 0.58, 0.4

SPREAD = 0.8  # of the responses' lengths, unless another is given
# Bytes that are read or written for each trained weight.
_TO_ADD_A_GRADIENT, _FOR_THE_OPTIMISER = 20, 40
_FOR_A_STATE = 20  # the same for each number in a delta layer's state, at each token
_FOR_A_TERMS_LOGIT = 16  # the same for each logit that a loss names: its softmax, and the term
_CHUNKED_DELTA = 3  # its arithmetic in chunks, as a multiple of the plain recurrence's


class Lengths(NamedTuple):
    """The mean tokens of a prompt and a response, and the spread of the responses' lengths.

    `spread` is the standard deviation of the logarithm of a response's length.
    """

    prompt: float
    response: float
    spread: float

    @classmethod
    def checked(
        cls, prompt: float | None, response: float | None, spread: float, limits: tuple[int, int]
    ) -> "Lengths":
        """Check the user's lengths. A mean that is None becomes a quarter of its limit."""
        means = []
        for name, mean, limit in zip(("prompt", "new"), (prompt, response), limits, strict=True):
            require(
                mean is None or 1 <= mean <= limit,
                f"mean_{name}_tokens must be from 1 to max_{name}_tokens ({limit}), not {mean}.",
            )
            means.append(mean or max(1, limit / 4))
        require(0 <= spread <= 3, f"length_spread must be from 0 to 3, not {spread}.")
        return cls(means[0], means[1], spread)

    def of_responses(self, count: int, limit: int) -> np.ndarray:
        """Lognormal lengths in a fixed random order, which have the mean once cut at `limit`."""
        shape = np.exp(self.spread * scipy.special.ndtri((np.arange(count) + 0.5) / count))

        def excess(scale: float) -> float:
            return float(np.clip(scale * shape, 1, limit).mean() - self.response)

        scale = scipy.optimize.brentq(excess, 0, 2 * limit / shape[0])
        lengths = np.clip(scale * shape, 1, limit).round().astype(int)
        return np.random.default_rng(0).permutation(lengths)

    def __str__(self) -> str:
        return (
            f"prompts of {self.prompt:,.0f} tokens and responses of {self.response:,.0f} on "
            f"average, with a spread of {self.spread:g}"
        )


@functools.lru_cache(maxsize=64)  # many of the meshes that are compared sample in the same way
def _schedule(
    lengths: Lengths, prompts: int, devices: int, room: Room, row: int, rule: Carrying | None
) -> DecodingSteps:
    """For so many `prompts` on each of the `devices`, which read usual rows of `row` tokens."""
    each = lengths.of_responses(devices * prompts * room.group, room.length)
    given = each.reshape(devices, prompts, room.group), room, lengths.prompt, row
    return carried_schedule(*given, rule) if rule else schedule(*given)


def _launches(c: Config) -> float:
    """The seconds that starting the kernels of one forward pass takes."""
    return c.layers * (_EXPERT_KERNELS if c.experts else _DENSE_KERNELS) * _KERNEL_SECONDS


@jax.jit
def _rows_needed(lengths: jax.Array, prompt: jax.Array, width: int) -> jax.Array:
    """How many rows of `width` tokens the update packs responses of `lengths` `[P, G]` into."""
    prompts = jnp.repeat(jnp.arange(len(lengths)), lengths.shape[1])
    return first_fit(prompts, jnp.full_like(prompts, prompt), lengths.ravel(), width)[0].max() + 1


class _Weights(NamedTuple):
    """How many of each kind one device multiplies by, once they are gathered along fsdp."""

    dense: float  # in the layers
    experts: float
    head: float
    active: float  # those of the layers that multiply each token

    @classmethod
    def of(cls, c: Config, mesh: Mapping[str, int]) -> "_Weights":
        head, tensor = c.vocab_size * c.width, mesh["tensor"]
        expert, active = 3 * c.layers * c.mlp_width * c.width, c.active_weights - head
        dense, experts = active - expert * c.active_experts, expert * c.experts / mesh["expert"]
        return cls(dense / tensor, experts / tensor, head / tensor, active / tensor)

    @property
    def total(self) -> float:
        return self.dense + self.experts + self.head


@dataclasses.dataclass(frozen=True)
class Clock:
    """Times a step's parts on one of the devices, all of which wait for the slowest.

    A sweep's lanes that share the device work as one larger batch, and read shared weights once.
    """

    step: Step
    chip: Chip
    sizes: Sizes
    lengths: Lengths

    def seconds(self) -> dict[str, float]:
        """The least seconds that the sampler and each later stage of a step take, by name."""
        seconds = {"sampler": self._sampling()}
        for name, model in self.step.models.items():
            if name == "critic":  # it estimates the values, and then trains
                seconds[name] = sum(self._passes(model, x, has_head=False) for x in (False, True))
            else:
                seconds[name] = self._passes(model, trains=name == "update")
        if whole := self.step.distributions:  # the frozen models run again in each epoch
            frozen = sum(self._passes(x, trains=False) for x in whole.frozen.values())
            seconds["update"] += self.step.method.epochs * frozen
        return seconds

    @property
    def _mesh(self) -> dict[str, int]:
        assert self.sizes.mesh is not None
        return dict(self.sizes.mesh.shape)

    @property
    def _item(self) -> int:
        """The bytes of an activation."""
        return int(jnp.dtype(self.step.policy.dtype).itemsize)

    def _copies(self, model: Any) -> int:
        """How many copies of a model's weights the device's lanes have between them."""
        return 1 if self.step.is_shared(model) else self.sizes.lanes

    def _work(self, flops: np.ndarray | float, moved: np.ndarray | float) -> np.ndarray:
        reading = moved / (_BANDWIDTH_SHARE * self.chip.bandwidth)
        return np.asarray(np.maximum(flops / (_FLOPS_SHARE * self.chip.flops), reading))

    def _gather(self, axis: str, whole: np.ndarray | float) -> np.ndarray | float:
        """Estimate the seconds for an all-gather or reduce-scatter of `whole` bytes along `axis`.

        An all-reduce costs one of each.
        """
        size, inner = self._mesh[axis], layout.AXES[layout.AXES.index(axis) :]
        if size == 1:
            return 0.0
        rate = self.chip.link
        if math.prod(self._mesh[x] for x in inner) > GPUS_IN_A_NODE:
            in_a_node = max(1, GPUS_IN_A_NODE // math.prod(self._mesh[x] for x in inner[1:]))
            rate = min(rate, in_a_node * self.chip.network)
        return _COLLECTIVE_SECONDS + whole * (size - 1) / size / (_BANDWIDTH_SHARE * rate)

    def _talk_in_layers(self, c: Config, tokens: np.ndarray | float) -> np.ndarray | float:
        """Estimate the seconds that the layers of one forward pass spend on communication.

        Each layer has two all-reduces over the tensor axis, and sends tokens to the experts and
        back.
        """
        sent = self._item * tokens * c.width
        to_experts = self._gather("expert", sent * self._mesh["expert"])
        return c.layers * (2 * self._gather("tensor", 2 * sent) + 2 * to_experts)

    def _gathering(self, c: Config) -> float:
        """The seconds that a pass spends on gathering the weights along fsdp, layer by layer."""
        whole = self._item * _Weights.of(c, self._mesh).total
        return float(c.layers * self._gather("fsdp", whole / c.layers))

    def _sampling(self) -> float:
        c, loops = self.step.policy.config, self.step.loops(self.sizes)
        room, usual = loops.room, Limits.of(self.chip.platform, c).prefill_tokens
        method, shards, rule = self.step.method, self.sizes.data_shards, None
        prompts = ceil_div(carry.groups_under_way(self.step.setup), shards)
        if method.carry:
            keeps = carry.keeps_cache(method, self.sizes)
            rule = Carrying(self.step.setup.needs.prompts, carry.max_staleness(method), keeps)
        work = _schedule(self.lengths, prompts, shards, room, usual, rule)
        weights, copies = _Weights.of(c, self._mesh), self._copies(self.step.models["update"])
        read, gathering = copies * (weights.total - weights.head), copies * self._gathering(c)

        def reading(row: int) -> float:
            """A packed row is run whole, however little is in it, and gathers its own weights."""
            tokens = self.sizes.lanes * row
            products = self._work(2 * tokens * weights.active, self._item * read)
            return float(products + _launches(c) + self._talk_in_layers(c, tokens) + gathering)

        prefills = work.prefills * reading(prefill.row_length(room, usual))
        rereads = work.rereads * reading(prefill.begun_length(room, usual))
        return gathering + (prefills + rereads + self._decoding(work, loops, copies)) / work.rounds

    def _decoding(self, work: DecodingSteps, loops: Loops, copies: int) -> float:
        policy, needs, prompt = self.step.policy, self.step.setup.needs, self.lengths.prompt
        c, weights = policy.config, _Weights.of(policy.config, self._mesh)
        rows, positions, widths = work.rows, work.positions, np.sort(loops.widths)
        run = self.sizes.lanes * widths[np.searchsorted(widths, rows)]
        # The drafts of a response in the narrowest loop, and the tokens that it then gains a step.
        drafts = np.clip(widths[0] / rows - 1, 0, min(loops.room.drafts, _USUAL_DRAFTS))
        gained, mean, rows = 1 + _ACCEPTED * drafts, positions / rows, rows * (1 + drafts)

        unchosen = (1 - c.active_experts / max(c.experts, 1)) ** (run * self._mesh["expert"])
        read = copies * self._item * (weights.total - unchosen * weights.experts)
        products = self._work(2 * run * (weights.active + weights.head), read)
        # Plain attention reads a prompt once for its group, and the paged kernels once for a row.
        readers = np.ceil(work.rows / needs.responses) if policy.attention == "plain" else rows
        per_head = 2 * c.head_dim / self._mesh["tensor"]
        own = costs.keys_seen(c, mean)
        in_prompt = costs.keys_seen(c, mean + prompt) - own
        attention = self.sizes.lanes * self._work(
            2 * per_head * c.heads * rows * (own + in_prompt),
            self._item * per_head * c.kv_heads * (rows * own + readers * in_prompt),
        )
        attention += self._work(0, _FOR_A_STATE * run * costs.state_size(c) / self._mesh["tensor"])
        choice = self._work(0, 3 * 4 * run * weights.head / c.width)
        fixed = _launches(c) + self._gather("data", 0) + 2 * self._gather("tensor", 0)
        if self.chip.platform == "gpu":
            # With plain attention, each of a layer's collectives ends one graph and begins another.
            cuts = sum(2 * c.layers for axis in ("tensor", "expert") if self._mesh[axis] > 1)
            fixed += _GRAPH_SECONDS * (1 + cuts * (policy.attention == "plain"))
        each = products + attention + choice + self._talk_in_layers(c, run) + fixed
        return float((each / gained).sum())

    def _passes(self, model: Any, trains: bool, has_head: bool = True) -> float:
        """All the micro-batches of a rollout: forward alone, or with gradients and updates."""
        policy, method, mesh = self.step.policy, self.step.method, self._mesh
        c, lanes, copies = model.config, self.sizes.lanes, self._copies(model)
        weights, prompt = _Weights.of(c, mesh), self.lengths.prompt
        parts = self.step.minibatches if trains else 1
        row = self.step.row_length(self.sizes, parts)
        groups, group = self.step.shape(parts)[:2]
        lengths = self.lengths.of_responses(parts * groups * group, policy.max_new_tokens)
        # The first minibatch stands for them all.
        first = np.sort(lengths.reshape(parts, groups, group)[0])[:, ::-1]
        if self.step.setup.needs.pairs:
            first = first.sum(-1, keepdims=True)
        rows = int(_rows_needed(first, min(round(prompt), policy.longest_prompt - 1), row))
        count = parts * ceil_div(rows, self.sizes.data_shards)

        # Costs are counted in forward passes. Going back costs one for the activations' gradients
        # and, without LoRA, one for the weights'. Whatever is recomputed adds one, as the head
        # always does. Attention's backward pass costs 2.5, since it makes its scores again.
        forwards, attentions, sends = 1, 1.0, 1
        if trains:
            memory = self.chip.bytes / lanes
            remat, _ = running.recomputed(c, policy.dtype, row, mesh["tensor"], memory)
            forwards = (3 if policy.base is None else 2) + bool(remat or c.experts)
            attentions, sends = 3.5 + (remat is True), 2 + bool(remat)
        head = weights.head * has_head * (1 if not trains else 4 if policy.base is None else 3)
        whole, logits = self.step.distributions, 0.0
        if trains and has_head and whole:
            head -= weights.head * (not whole.read_by_others)  # which is then not made twice
            logits = (1 + len(whole.frozen)) * lanes * row * weights.head / c.width
        trained = lanes * weights.total / mesh["fsdp"] * (trains and policy.base is None)
        gathers = 1 if not trains else 3 if policy.base is None else 2
        one = (
            self._work(
                2 * lanes * row * (forwards * weights.active + head),
                copies * forwards * self._item * weights.total,
            )
            + self._work(0, _TO_ADD_A_GRADIENT * trained + _FOR_A_TERMS_LOGIT * logits)
            + sends * self._talk_in_layers(c, lanes * row)
            + copies * gathers * self._gathering(c)
            + forwards * _launches(c)
        )
        in_prompt = costs.pairs(c, prompt)
        pairs = (costs.pairs(c, prompt + lengths) - in_prompt).sum() + parts * groups * in_prompt
        flops = attentions * 4 * pairs * c.heads * c.head_dim / math.prod(mesh.values())
        delta = _CHUNKED_DELTA * costs.delta_flops(c) / mesh["tensor"]
        flops += (4 if trains else 1) * count * row * delta
        total = count * one + self._work(lanes * flops, 0)
        if not trains:
            return float(total)
        update = self._work(0, _FOR_THE_OPTIMISER * trained) + self._gather("data", 8 * trained)
        return float(method.epochs * (total + parts * update))
