"""The benchmark's workloads: their models, their prompts, and the arithmetic that they need."""

import itertools
import json
import random
from pathlib import Path
from typing import Any, Literal, NamedTuple

import inputs
import jax
import numpy as np

from jaxrl_llm.models import Config, costs
from jaxrl_llm.models.huggingface import hub, tensors
from jaxrl_llm.policies import export
from jaxrl_llm.text.tokenizer import Tokenizer

SMOL, GSM8K = "HuggingFaceTB/SmolLM2-135M-Instruct", "openai/gsm8k"
_TINY = Path(__file__).parents[2] / "tests/format_1/model"
Size = Literal["tiny", "small", "large"]
WORDS = ["river", "stone", "cloud", "green", "seven", "table", "light", "horse"]
_SIZES = ("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers")
_HEADS = ("num_attention_heads", "num_key_value_heads")


def _shape(model_type: str, architecture: str, *sizes: int, **more: Any) -> dict[str, Any]:
    named = dict(zip((*_SIZES, *_HEADS), sizes, strict=True))
    return {"model_type": model_type, "architectures": [architecture], **named, **more}


_QWEN2 = "qwen2", "Qwen2ForCausalLM"
SHAPES = {
    "qwen2.5-1.5b-shape": _shape(*_QWEN2, 151_936, 1536, 8960, 28, 12, 2),
    "qwen3.5-0.8b-shape": _shape(  # with 8 of its 24 layers
        *("qwen3_5_text", "Qwen3_5ForCausalLM", 248_320, 1024, 3584, 8, 8, 2),
        linear_num_value_heads=16,
        rope_theta=1e7,
    ),
    "small-shape": _shape(*_QWEN2, 256, 256, 512, 2, 4, 2),
    "small-experts-shape": _shape(
        *("qwen3_moe", "Qwen3MoeForCausalLM", 256, 256, 512, 2, 4, 2),
        head_dim=64,
        num_experts=4,
        num_experts_per_tok=2,
        moe_intermediate_size=128,
    ),
    "tiny-shape": _shape(*_QWEN2, 256, 32, 48, 2, 4, 2),
}
"""Models that are given random weights."""
_FIXED = {"eos_token_id": 0, "max_position_embeddings": 4096, "tie_word_embeddings": True}


def config_of(shape: str) -> Config:
    return Config.from_hugging_face(SHAPES[shape] | _FIXED)


class Workload(NamedTuple):
    model: str
    prompts: int
    group: int
    prompt_tokens: int | None  # None for natural prompts, answered at their natural length
    new_tokens: int
    dtype: str = "float32"
    stop_ids: int = 0  # how many of a random model's tokens end a response
    sample_batch: int | None = None
    kind: str = "grpo"  # one of `PEERS`
    lora_rank: int | None = None
    teacher: str | None = None
    data: str | None = None  # the file that it reads, named for one of `inputs.in_layout`'s layouts

    @property
    def stops(self) -> bool:
        """Whether a response may end before its limit."""
        return not self.prompt_tokens or self.stop_ids > 0


_W1 = Workload(SMOL, 4, 8, 96, 64)
WORKLOADS = {
    "w1": _W1,
    "w2": Workload(SMOL, 8, 8, None, 256),
    "w3": Workload(SMOL, 4, 8, None, 768),
    "qwen3.5": Workload("qwen3.5-0.8b-shape", 4, 8, 96, 64),
    "gpu": Workload("qwen2.5-1.5b-shape", 16, 8, 256, 512, "bfloat16"),
    "tiny": Workload("tiny-shape", 2, 4, 16, 8, "bfloat16"),
    # Responses of unequal lengths, and slots for half of them, so the sampler refills and narrows.
    "gpu-realistic": Workload("qwen2.5-1.5b-shape", 32, 16, 256, 3072, "bfloat16", 200, 16),
    "tiny-realistic": Workload("tiny-shape", 4, 4, 16, 48, "bfloat16", 20, 2),
    "distill": _W1._replace(kind="distill", teacher="HuggingFaceTB/SmolLM2-360M-Instruct"),
    "critic": _W1._replace(kind="ppo"),
    "lora": _W1._replace(lora_rank=16),
    "episodes": Workload(SMOL, 2, 8, None, 160, kind="episodes"),
    "sft": Workload(SMOL, 16, 1, None, 512, kind="sft", data="sft.jsonl"),
    "dpo": Workload(SMOL, 8, 1, None, 512, kind="dpo", data="dpo.jsonl"),
    "quickstart": Workload(SMOL, 4, 8, None, 16, kind="quickstart"),
    "generate": Workload(SMOL, 32, 1, None, 128, kind="generate"),
    "generate-one": Workload(SMOL, 8, 1, None, 64, kind="generate-one"),
    "chat": Workload(SMOL, 4, 1, None, 96, kind="chat"),
    "eval": Workload(SMOL, 32, 1, None, 192, kind="eval", data="eval.jsonl"),
    "export": Workload(SMOL, 1, 1, None, 512, kind="export", data="sft.jsonl"),
    "load-prompts": Workload(SMOL, 100, 1, None, 1, kind="load", data="questions.csv"),
    "load-chats": Workload(SMOL, 100, 1, None, 1, kind="load", data="conversations.jsonl"),
    "load-pairs": Workload(SMOL, 100, 1, None, 1, kind="load", data="pairs.parquet"),
    "grade": Workload(SMOL, 100, 1, None, 1, kind="grade", data="grade.jsonl"),
}
PEERS = {
    **dict.fromkeys(("grpo", "distill", "episodes", "sft", "dpo"), ("trl",)),
    **dict.fromkeys(("ppo", "quickstart"), ()),  # TRL no longer has PPO
    **dict.fromkeys(("generate", "eval"), ("transformers", "continuous")),
    **dict.fromkeys(("generate-one", "chat"), ("transformers", "lookup")),
    **dict.fromkeys(("export", "load", "grade"), ("transformers",)),
}
"""The systems that each kind of work is timed beside, unless others are named."""


def sized(work: Workload, size: Size) -> Workload:
    """The work made larger, or so tiny that it only shows whether the job runs."""
    if size == "small":
        return work
    if size == "tiny":
        model, new_tokens = str(_TINY), 600 if work.data or work.kind == "episodes" else 8
        work = work._replace(model=model, prompts=2, group=min(work.group, 2))
        return work._replace(new_tokens=new_tokens, teacher=work.teacher and model)
    if work.kind == "export":
        return work._replace(model="qwen3.5-0.8b-shape")
    if work.kind in ("generate", "generate-one"):
        return work._replace(new_tokens=4 * work.new_tokens)
    return work._replace(prompts=work.prompts * {"load": 1000, "grade": 100}.get(work.kind, 4))


def _write_random_model(settings: dict[str, Any], folder: Path, out: Path) -> None:
    """A model whose tokenizer has a token for each byte and made-up ones for the rest.

    `folder` gets its settings, from which the whole model is exported to `out`.
    """
    from tokenizers.pre_tokenizers import ByteLevel
    from transformers import Qwen2Tokenizer

    vocabulary = settings["vocab_size"]
    symbols = ["<|endoftext|>", "Ġ", *sorted({*ByteLevel.alphabet()} - {"Ġ"})][:vocabulary]
    symbols += [f"w{i}" for i in range(len(symbols), vocabulary)]
    Qwen2Tokenizer({x: i for i, x in enumerate(symbols)}, []).save_pretrained(folder)
    (folder / "config.json").write_text(json.dumps(settings | _FIXED))
    config, rng = Config.from_hugging_face(settings | _FIXED), np.random.default_rng(0)
    params = jax.tree.map_with_path(
        lambda at, x: (
            ("norm" in str(at)) * (1 - config.norm_offset)
            + 0.02 * rng.standard_normal(x.shape, np.float32)
        ),
        tensors.shapes(config),
    )
    read = export.from_devices(params)
    export.write(out, Tokenizer(folder), config, read, None, False, "bfloat16", [0])


def model_folder(model: str, scratch: Path) -> Path:
    if model not in SHAPES:
        return hub.fetch(model, hub.SETTINGS + hub.WEIGHTS)
    if not (scratch / model).exists():
        _write_random_model(SHAPES[model], scratch / "settings", scratch / model)
    return scratch / model


def gsm8k_rows(source: str) -> list[dict[str, Any]]:
    """GSM8K's problems, or others with worked solutions, from a Hub id or a file."""
    from jaxrl_llm import data

    return list(data.load(source, config="main" if source == GSM8K else None).gradable().rows)


def prompts(work: Workload, folder: Path, gsm8k: str) -> tuple[list[str], list[int]]:
    """The prompts and their lengths. Only those of chats and episodes still need the template."""
    from transformers import AutoTokenizer

    tokenizer: Any = AutoTokenizer.from_pretrained(folder)
    if work.prompt_tokens:
        rng, size = random.Random(0), work.prompt_tokens
        long = (" ".join(rng.choices(WORDS, k=size)) for _ in range(work.prompts))
        texts = [tokenizer.decode(tokenizer.encode(text)[:size]) for text in long]
    elif work.kind == "chat":
        texts = [*itertools.islice(itertools.cycle(inputs.CONVERSATION), work.prompts)]
    elif work.kind in ("episodes", "quickstart"):
        texts = [f"What is 40 + {i}?" for i in range(work.prompts)]
    else:
        is_open = work.kind in ("generate", "generate-one")
        asked = inputs.QUESTIONS if is_open else [x["prompt"] for x in gsm8k_rows(gsm8k)]
        texts = [*itertools.islice(itertools.cycle(asked), work.prompts)]
        if tokenizer.chat_template:
            chats = [inputs.said("user", x) for x in texts]
            texts = tokenizer.apply_chat_template(chats, tokenize=False, add_generation_prompt=True)
    return texts, [len(tokenizer.encode(text)) for text in texts]


def write_data(work: Workload, texts: list[str], problems: str, folder: Path) -> Path:
    """Write the work's file of data. The `texts`, if there are any, are its prompts."""
    file, rows = folder / str(work.data), inputs.repeated(gsm8k_rows(problems), work.prompts)
    if texts:
        rows = [row | {"prompt": text} for row, text in zip(rows, texts, strict=True)]
    inputs.write_rows([inputs.in_layout(file.stem, *x) for x in enumerate(rows)], file)
    return file


class Arithmetic(NamedTuple):
    """What a step needs if each prompt is computed once and nothing is padded or recomputed."""

    forward_flops: float  # sampling takes this, and the update three times as much
    decoding_bytes: float  # the weights for each position, and the caches in use

    @classmethod
    def of(cls, work: Workload, c: Config, prompts: list[int], length: float) -> "Arithmetic":
        s, new = np.array(prompts, float), work.group * length
        body = c.active_weights - c.vocab_size * c.width
        in_prompt = costs.pairs(c, s)  # of a query and a key
        pairs = (in_prompt + work.group * (costs.pairs(c, s + length) - in_prompt)).sum()
        products = body * s.sum() + c.active_weights * new * len(s)
        own = costs.keys_seen(c, length / 2)
        seen = work.group * own + costs.keys_seen(c, s + length / 2) - own
        cached = length * np.sum(seen) * 2 * c.kv_heads * c.head_dim
        states = 8 * costs.state_size(c) * new * len(s)  # in float32, read and written
        item = 4 if work.dtype == "float32" else 2
        return cls(
            2 * products
            + 4 * pairs * c.heads * c.head_dim
            + costs.delta_flops(c) * (s + new).sum(),
            item * (c.active_weights * work.new_tokens + cached) + states,
        )
