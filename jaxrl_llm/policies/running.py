"""From a language model's settings to the network and the sampler that `sampling/` runs."""

import contextlib
import dataclasses
from collections.abc import Iterator
from functools import partial
from typing import Any, Literal, Protocol, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import Mesh

from jaxrl_llm._stats import Number
from jaxrl_llm.errors import require
from jaxrl_llm.models import Config, Decoder, costs, layout, lora
from jaxrl_llm.models.config import layer_kinds, mixer_features
from jaxrl_llm.models.kernels.choice import Attention
from jaxrl_llm.policies.base import Policy
from jaxrl_llm.rollout import Prompts
from jaxrl_llm.sampling.generate import Sampler
from jaxrl_llm.sampling.network import Network
from jaxrl_llm.sampling.room import Limits
from jaxrl_llm.sampling.softmax import tempered
from jaxrl_llm.sampling.token_choice import Part, choose
from jaxrl_llm.text.stop_strings import Matcher
from jaxrl_llm.text.tokenizer import Tokenizer

F = TypeVar("F")
_KEPT_SHARE = 1 / 5  # of a device's memory, for what a training pass keeps for its backward pass
USUAL_BYTES = 10 * 2**30  # stands for the memory of a device that states none, as a CPU does
LOGITS_SHARE = 1 / 48  # of an accelerator's memory, for the float32 logits that are made at once
# If the logits are made in several chunks, the backward pass computes them again. A CPU has memory
# to spare and little speed, so it gets room for all the float32 logits of its usual micro-batch of
# 1,280 tokens, even with the largest vocabulary, Gemma's.
_CPU_LOGITS_BYTES = 4 * 1280 * 262_144
_built_in: set[Any] = set()


class Runnable(Protocol):
    """What this file reads of a `LanguageModel`, which documents it."""

    params: Any
    base: Any
    lora_alpha: float | None
    config: Config
    dtype: str
    attention: Attention
    shapes: Literal["fitted", "fixed"]
    tokenizer: Tokenizer | None
    max_new_tokens: int
    stop_ids: tuple[int, ...]
    temperature: Number
    top_k: int | None
    top_p: Number | None

    @property
    def vocabulary(self) -> int: ...


def check_context(config: Config, prompt: int, new: int) -> None:
    require(
        new < config.context,
        f"max_new_tokens ({new}) leaves no room for a prompt in the model's context of "
        f"{config.context}. Lower it.",
    )
    require(
        prompt + new <= config.context,
        f"{prompt} prompt tokens and {new} new tokens exceed the model's context of "
        f"{config.context}. Lower max_new_tokens or max_prompt_tokens.",
    )


def recomputed(
    c: Config, dtype: str, tokens: float, tensor: int, device_bytes: float
) -> tuple[bool | Literal["projections"], float]:
    """Choose what a backward pass over `tokens` tokens on one device recomputes.

    Returns the value for `Decoder.remat`, and the bytes of activations that are then kept. The
    choice is the least recomputation that keeps those within their share of `device_bytes`.
    `tensor` is the size of the mesh's tensor axis.
    """
    each = jnp.dtype(dtype).itemsize * c.layers * tokens / tensor
    mixed_in, mixed_out = np.mean([mixer_features(c, kind) for kind in layer_kinds(c)], 0).tolist()
    attention = c.width + mixed_out  # with the layer's input
    projections = c.width * tensor * (2 if c.output_norms else 1) + mixed_in
    # The experts' products are always recomputed.
    projections += 2 * (c.shared_expert_width if c.experts else c.mlp_width)
    if each * (attention + projections) <= _KEPT_SHARE * device_bytes:
        return False, each * (attention + projections)
    if each * attention <= _KEPT_SHARE * device_bytes:
        return "projections", each * attention
    return True, each * c.width


def network(
    policy: Runnable,
    tokens: int = 0,
    *,
    headless: bool = False,
    device_bytes: float | None = None,
) -> Network:
    """Build the network that runs a policy's weights.

    `tokens` is the size of a training pass, which decides how much its backward pass must recompute
    to fit in `device_bytes`. `headless` is for a critic, whose weights have no output head.
    """
    c = dataclasses.replace(policy.config, tied=True) if headless else policy.config
    on_cpu = device_bytes is None and jax.default_backend() == "cpu"
    sizes, device_bytes = layout.sizes(), device_bytes or USUAL_BYTES
    logits_bytes = _CPU_LOGITS_BYTES if on_cpu else LOGITS_SHARE * device_bytes
    each = tokens / layout.batch_shards(sizes)
    remat, _ = recomputed(c, policy.dtype, each, sizes.get("tensor", 1), device_bytes)
    variables = {"params": policy.params}
    if policy.lora_alpha is not None:
        variables = {
            "params": policy.base,
            "lora": lora.collection(policy.params, policy.lora_alpha),
        }
    temper = partial(tempered, temperature=policy.temperature, real_tokens=policy.vocabulary)
    return Network(
        Decoder(c, policy.dtype, remat, policy.attention), variables, temper, logits_bytes
    )


@contextlib.contextmanager
def tracing(
    policy: Policy, mesh: Mesh | None = None, platform: str | None = None
) -> Iterator[None]:
    """Set the mesh and the matmul precision while a policy's programs and gradients are traced.

    The mesh becomes visible to `models.layout`. A float32 language model is made to multiply in
    full float32, where by default a TPU would round to bfloat16 and a GPU to TF32.
    """
    is_float32 = getattr(policy, "dtype", None) == "float32"
    rounds = (platform or jax.default_backend()) != "cpu"
    with contextlib.ExitStack() as stack:
        if mesh is not None:
            stack.enter_context(jax.sharding.use_abstract_mesh(mesh.abstract_mesh))
        if is_float32 and rounds and jax.config.values["jax_default_matmul_precision"] is None:
            stack.enter_context(jax.default_matmul_precision("highest"))
        yield


def built_in(method: F) -> F:
    """Marks a method of `LanguageModel`, so that a subclass's own can be told from it."""
    _built_in.add(method)
    return method


def _keeps(policy: Policy, *methods: str) -> bool:
    return all(getattr(type(policy), x) in _built_in for x in methods)


def has_slots(policy: Policy) -> bool:
    """Whether the policy uses `LanguageModel.sample`, so that `sampler` can be run directly."""
    return _keeps(policy, "sample")


def packs(policy: Policy) -> bool:
    """Whether the policy keeps `LanguageModel`'s forward passes, so that rows can be packed."""
    return _keeps(policy, "score", "states", "token_logits")


def matcher(policy: Runnable) -> Matcher | None:
    return policy.tokenizer.endings.matcher if policy.tokenizer else None


def _fitting_slots(policy: Runnable) -> int:
    """How many responses of the greatest length have room for their keys and values."""
    c, item = policy.config, jnp.dtype(policy.dtype).itemsize
    each = 2 * item * c.kv_heads * c.head_dim * int(costs.keys_seen(c, policy.max_new_tokens))
    return max(1, USUAL_BYTES // max(each, 1))


def sampler(
    policy: Runnable,
    prompts: Prompts,
    key: Array,
    group: int,
    greedy: Array | bool = False,
    slots: int | None = None,
    platform: str | None = None,
) -> Sampler:
    """Build the sampler for a batch of prompts.

    `slots` is as in `Sampler`. By default there is one for each response, except on a CPU, which
    has its `Limits.most_slots` for each shard of the batch. A CPU also takes no more than fit in
    `USUAL_BYTES`.
    """
    check_context(policy.config, prompts.tokens.shape[1], policy.max_new_tokens)
    platform, shards = platform or jax.default_backend(), layout.batch_shards(layout.sizes())
    limits = Limits.of(platform, policy.config)
    if platform == "cpu":
        slots = min(slots or limits.most_slots * shards, _fitting_slots(policy) * shards)
    part = Part.on_mesh(policy.config.vocab_size)
    return Sampler(
        network=network(policy),
        choose=partial(choose, top_k=policy.top_k, top_p=policy.top_p, part=part),
        prompts=prompts,
        key=key,
        group=group,
        length=policy.max_new_tokens,
        greedy=jnp.logical_or(greedy, policy.temperature == 0),
        stop_ids=policy.stop_ids,
        matcher=matcher(policy),
        slots=slots or len(prompts.ids) * group,
        limits=limits,
        narrow=policy.shapes == "fitted",
    )
