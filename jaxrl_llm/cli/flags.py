"""The command's flags. A docstring under a field is its help text."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Literal

import tyro

Repeated = Annotated[tyro.conf.UseAppendAction[list[str]], tyro.conf.arg(metavar="FILE.py:NAME")]


@dataclass(kw_only=True)
class Common:
    """The flags of every command that trains."""

    task: Literal["arithmetic", "bandit", "questions", "reacher", "running-sum"] | None = None
    """A built-in task. All but arithmetic, the default, bring their own small policy."""
    model: str = "HuggingFaceTB/SmolLM2-135M-Instruct"
    """A Hugging Face Hub id or a folder: Qwen2, Qwen2.5, Qwen3 or Llama."""
    data: Path | None = None
    """JSON Lines with a prompt, question or problem, and perhaps an answer. Without it: sums."""
    held_out: Path | None = None
    """A file like --data, answered greedily before and after training."""
    reward: Repeated = field(default_factory=list)
    """A function in TRL's signature, or math (the default) or finished-math. Repeat for several."""
    monitor: Repeated = field(default_factory=list)
    """A function like --reward that is logged and never trained on."""
    chat: bool = False
    """Send text in a `prompt` column as a user's message. Without this it is sent as it is."""
    system: str | None = None
    """A system message for every prompt that has none."""
    steps: int | None = None
    """Rollouts to train on: by default 20, or 200 with a small policy."""
    prompts: int = 4
    """Prompts in a rollout."""
    group: int = 8
    """Responses to each prompt."""
    lr: float | None = None
    """The learning rate: by default the method's 1e-6, or one that suits the built-in task."""
    minibatches: int | None = None
    """Updates in a pass over a rollout: by default the method's."""
    epochs: int | None = None
    """Passes over each rollout: by default 1."""
    set: Annotated[tyro.conf.UseAppendAction[list[str]], tyro.conf.arg(metavar="NAME=VALUE")] = (
        field(default_factory=list)
    )
    """Any other setting of the method, such as eps_high=0.3, kl_coef=0 or warmup_steps=5."""
    max_new_tokens: int | None = None
    """The longest response: by default 256, or 16 on sums."""
    max_prompt_tokens: int | None = None
    """Longer prompts are dropped and counted: by default 1024, or what the context leaves."""
    temperature: float = 1.0
    """Of sampling and training alike."""
    top_k: int | None = None
    """Sample among this many likeliest tokens."""
    top_p: float | None = None
    """Sample among the likeliest tokens that hold this much probability."""
    dtype: Literal["float32", "bfloat16"] | None = None
    """The type to compute in: by default float32 on a CPU and bfloat16 elsewhere."""
    lora_rank: int | None = None
    """Train LoRA adapters of this rank and leave the model's weights frozen."""
    lora_alpha: float | None = None
    """Adapters are scaled by alpha / rank: by default 2."""
    micro_batch: int | None = None
    """The most responses in one pass on one device. Lower it to save memory."""


@dataclass(kw_only=True)
class Train(Common):
    """Train a model. With no flags: GRPO on sums with SmolLM2-135M-Instruct.

    Example: jaxrl-llm train dcpo --model Qwen/Qwen2.5-0.5B-Instruct --data gsm8k.jsonl
    --steps 100 --out runs/first
    """

    method: tyro.conf.Positional[str] = "grpo"
    """bnpo, dcpo, mo-grpo, grpo, dr-grpo, dapo, gdpo, gspo, cispo, dppo, rloo, remax, reinforce,
    reinforce-pp, reinforce-pp-baseline, or FILE.py:NAME for your own."""
    mesh: str | None = None
    """data=N spreads the prompts over N devices: by default all that it can."""
    seed: int = 0
    """Fixes the order of the prompts and every random draw."""
    checkpoint_every: int | None = None
    """Steps between checkpoints: by default 20 with a language model. The last is saved too."""
    out: Path | None = None
    """The run folder: by default a new one under runs/. The same folder resumes its run."""


@dataclass(kw_only=True)
class Sweep(Common):
    """Train a grid of hyperparameters times seeds as one compiled program.

    Example: jaxrl-llm sweep grpo mo-grpo --task bandit --grid lr=0.01,0.1 --seeds 8 --out runs/grid
    """

    methods: Annotated[
        tyro.conf.Positional[tuple[str, ...]], tyro.conf.arg(metavar="METHOD ...")
    ] = ("grpo",)
    """One method as for train, or several to compare."""
    grid: Annotated[
        tyro.conf.UseAppendAction[list[list[str]]], tyro.conf.arg(metavar="NAME=A,B,...")
    ] = field(default_factory=list)
    """An axis: any setting of the method, group or prompts. Repeat for several."""
    seeds: int = 1
    """Seeds for each setting, counting from 0."""
    max_lanes: int | None = None
    """The most lanes to train at once: by default as many as fit."""
    memory_gb: float | None = None
    """The memory to use on each device: by default 70 percent of what is free."""
    out: Path | None = None
    """The folder for results.csv and the plots: by default a new one under runs/."""
