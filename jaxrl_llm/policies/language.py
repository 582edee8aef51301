"""A language model as a policy."""

from functools import partial
from pathlib import Path
from typing import Any, Literal

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array

from jaxrl_llm._stats import Number
from jaxrl_llm.errors import require
from jaxrl_llm.models import Config, Decoder, hub, lora, weights
from jaxrl_llm.models.tokenizer import Tokenizer
from jaxrl_llm.policies.base import Policy
from jaxrl_llm.rollout import Prompts, Rollout, Scores
from jaxrl_llm.sampling.choice import choose, tempered
from jaxrl_llm.sampling.generate import generate
from jaxrl_llm.sampling.score import score

_static = partial(struct.field, pytree_node=False)
_STORED_BYTES = 2**31  # activations that a training pass may keep before layers are recomputed


def _check_context(config: Config, prompt: int, new: int) -> None:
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


class LanguageModel(Policy, kw_only=True):
    """A decoder with its sampling settings. `language_model` loads one and explains the fields."""

    config: Config = _static()
    stop_ids: tuple[int, ...] = _static(default=())
    tokenizer: Tokenizer | None = _static(default=None)
    temperature: Number = 1.0
    top_p: Number | None = None
    top_k: int | None = _static(default=None)
    max_prompt_tokens: int | None = _static(default=None)
    dtype: str = _static(default="float32")
    name: str = _static(default="")
    base: Any = None  # the frozen weights, when `params` are LoRA adapters
    lora_alpha: float | None = _static(default=None)

    def with_lora(self, rank: int, alpha: float | None = None, seed: int = 0) -> "LanguageModel":
        """Freeze the weights and train an adapter on each of every layer's seven projections.

        An adapter adds `alpha / rank * B A x`, and `alpha` is twice the rank by default.
        """
        lora.check(rank, alpha)
        require(self.base is None, "This policy has LoRA adapters already.")
        adapters = lora.init(self.config, rank, seed)
        return self.replace(params=adapters, base=self.params, lora_alpha=float(alpha or 2 * rank))

    @property
    def _variables(self) -> dict[str, Any]:
        if self.lora_alpha is None:
            return {"params": self.params}
        return {"params": self.base, "lora": lora.collection(self.params, self.lora_alpha)}

    def _temper(self, logits: Array) -> Array:
        return tempered(logits, self.temperature, self.vocabulary)

    def _recompute_layers(self, rollout: Rollout) -> bool:
        c, (prompts, group, length) = self.config, rollout.tokens.shape
        prompt = rollout.prompts.tokens.shape[1]
        per_token = 2 * (c.width + c.mlp_width) + (c.heads + 2 * c.kv_heads) * c.head_dim
        return 4 * per_token * c.layers * prompts * (prompt + group * length) > _STORED_BYTES

    def sample(
        self, prompts: Prompts, key: Array, group: int, greedy: Array | bool = False
    ) -> Rollout:
        _check_context(self.config, prompts.tokens.shape[1], self.max_new_tokens)
        best = jnp.logical_or(greedy, self.temperature == 0)

        def pick(position: Array, logits: Array) -> tuple[Array, Array]:
            own_key = jax.random.fold_in(key, position)
            return choose(own_key, self._temper(logits), best, self.top_k, self.top_p)

        return generate(
            Decoder(self.config, self.dtype),
            self._variables,
            prompts,
            pick,
            group=group,
            length=self.max_new_tokens,
            stop_ids=self.stop_ids,
        )

    def score(self, rollout: Rollout) -> Scores:
        decoder = Decoder(self.config, self.dtype, remat=self._recompute_layers(rollout))
        return score(decoder, self._variables, rollout, self._temper)

    @property
    def vocabulary(self) -> int:
        return self.tokenizer.size if self.tokenizer else self.config.vocab_size

    def ends(self, prompts: Prompts, tokens: Array) -> Array:
        return jnp.isin(tokens, jnp.array(self.stop_ids, jnp.int32))

    def describe(self) -> dict[str, Any]:
        names = ("max_new_tokens", "max_prompt_tokens", "temperature", "top_k", "top_p", "dtype")
        rank = None if self.base is None else lora.rank_of(self.params)
        adapters = {"lora_rank": rank, "lora_alpha": self.lora_alpha}
        own = {name: getattr(self, name) for name in names}
        return {"model": self.name} | own | adapters | super().describe()


def language_model(
    model: str | Path,
    *,
    max_new_tokens: int = 256,
    max_prompt_tokens: int | None = None,
    temperature: float = 1.0,
    top_k: int | None = None,
    top_p: float | None = None,
    dtype: Literal["float32", "bfloat16"] | None = None,
    lora_rank: int | None = None,
    lora_alpha: float | None = None,
) -> LanguageModel:
    """Load a Qwen2, Qwen2.5, Qwen3 or Llama model. Every setting is checked before the weights.

    Args:
        model: A Hugging Face Hub id, or a folder with a config, a tokenizer and safetensors.
        max_new_tokens: The longest response, its stop token included.
        max_prompt_tokens: Longer prompts are dropped and counted. By default 1,024, or what the
            context has room for.
        temperature: Of both sampling and training; 0 takes the likeliest token. The checkpoint's
            own generation settings are ignored, apart from its stop ids.
        top_k: Sample among this many likeliest tokens.
        top_p: Sample among the likeliest tokens that hold this much probability.
        dtype: The type to compute in: by default float32 on a CPU and bfloat16 elsewhere.
            The weights themselves are always float32.
        lora_rank: Train LoRA adapters of this rank and leave the weights frozen.
        lora_alpha: See `LanguageModel.with_lora`.
    """
    counts = {"max_new_tokens": max_new_tokens, "max_prompt_tokens": max_prompt_tokens}
    for name, count in (counts | {"top_k": top_k}).items():
        require(count is None or count >= 1, f"{name} must be 1 or more, not {count}.")
    require(0 <= temperature < float("inf"), f"temperature must be 0 or more, not {temperature}.")
    require(top_p is None or 0 < top_p <= 1, f"top_p must be above 0 and at most 1, not {top_p}.")
    require(dtype in (None, "float32", "bfloat16"), "dtype must be float32 or bfloat16.")
    if (lora_rank, lora_alpha) != (None, None):
        lora.check(lora_rank, lora_alpha)
    folder = hub.fetch(model, hub.SETTINGS)
    config = Config.from_hugging_face(hub.read_json(folder / "config.json"))
    max_prompt_tokens = max_prompt_tokens or max(1, min(1024, config.context - max_new_tokens))
    _check_context(config, max_prompt_tokens, max_new_tokens)
    tokenizer = Tokenizer(folder)
    require(
        tokenizer.size <= config.vocab_size,
        f"The tokenizer has {tokenizer.size} ids but the model only {config.vocab_size}. "
        "Use the tokenizer that belongs to this model.",
    )
    policy = LanguageModel(
        params=weights.load(hub.fetch(model, hub.WEIGHTS), config),
        config=config,
        tokenizer=tokenizer,
        stop_ids=tokenizer.stop_ids,
        max_new_tokens=max_new_tokens,
        max_prompt_tokens=max_prompt_tokens,
        temperature=float(temperature),
        top_k=top_k,
        top_p=None if top_p == 1 else top_p,
        dtype=dtype or ("float32" if jax.default_backend() == "cpu" else "bfloat16"),
        name=str(folder.resolve()) if Path(model).expanduser().is_dir() else str(model),
    )
    return policy.with_lora(lora_rank, lora_alpha) if lora_rank else policy
