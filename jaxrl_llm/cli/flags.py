"""The flags of the commands that train. A docstring under a field is its help text.

The flags that Python has as keywords too come from the groups in `settings.py`.
"""

from dataclasses import dataclass
from typing import Annotated, Literal

import tyro

from jaxrl_llm.cli import inheritance
from jaxrl_llm.cli.data import DataFlags
from jaxrl_llm.cli.declaring import command
from jaxrl_llm.cli.episodes import Episodes
from jaxrl_llm.cli.launch import Launch
from jaxrl_llm.cli.presets import PRESETS
from jaxrl_llm.cli.rewards import Grading
from jaxrl_llm.settings import (
    SWEEP_CHECKPOINT_MINUTES,
    Devices,
    Generation,
    LaneLimits,
    Loading,
    Prompting,
    Schedule,
    setting,
)

_INHERIT = inheritance.help_of_inherit("If --model is a run, take its")
_PRESET_HELP = f"A paper's run, which other flags amend: {', '.join(PRESETS)}."


@dataclass(frozen=True, kw_only=True)
class Common(Grading, DataFlags, Generation, Prompting, Episodes, Loading, Devices):
    """The flags of every command that trains, starting with those that most runs need."""

    model: str = setting("HuggingFaceTB/SmolLM2-135M-Instruct", names_files=True)
    """A Hugging Face Hub id, a model's folder or a run's. The families are Qwen2, Qwen2.5, Qwen3,
    Qwen3.5 (also with experts), Gemma 3, Llama, Mistral and SmolLM3."""
    data: list[str] = setting([], names_files=True, metavar="SOURCE")
    """A file, a folder or a Hub id of prompts or pairs. Repeat to mix several. Without it: sums."""
    data_weights: str | None = setting(None, metavar="A,B,...")
    """A weight for each --data: with 3,1 the first gives three in four prompts. By default every
    row is drawn equally often."""
    held_out: list[str] = setting([], names_files=True, metavar="SOURCE|N")
    """Data like --data, or a number of its prompts to set aside, scored before and after. Repeat
    for several sources. The sums hold out 128, unless you give fewer."""
    task: Literal["arithmetic", "bandit", "questions", "reacher", "running-sum"] | None = None
    """A built-in task. All but arithmetic, the default, bring their own small policy."""
    config: str | None = setting(None, repeated_by_config=False, metavar="FILE")
    """A TOML file of these flags, or a run's config.json. Flags that you type amend it."""
    fork: str | None = setting(None, names_files=True, metavar="RUN/checkpoints/STEP")
    """Go on from that whole state, with that run's flags. Flags that you type amend them."""
    steps: int | None = None
    """Rollouts to train on: by default 20, or 200 with a small policy."""
    prompts: int | None = None
    """Prompts in a rollout: by default 4, or 32 with a critic."""
    group: int | None = None
    """Responses to each prompt: by default 8, 1 with a critic, or 5 to pick a pair from."""
    lr: float | None = None
    """The learning rate: by default the method's 1e-6, or one that suits the built-in task."""
    set: list[str] = setting([], metavar="NAME=VALUE")
    """Any other setting of the method, such as eps_high=0.3, kl_coef=0, lag=1 or carry=16."""
    teacher: str | None = setting(None, names_files=True, metavar="MODEL")
    """A frozen model with the same tokenizer, for the method distill or --set distill_coef=1."""
    held_out_split: str | None = None
    """The split to hold out, of --held-out or else of --data."""
    held_out_references: str | None = setting(None, names_files=True)
    """Like --references, for --held-out."""
    all_turns: bool = False
    """Have sft train on every assistant turn of a conversation, and not only on the last."""
    minibatches: int | None = None
    """Updates in a pass over a rollout: by default the method's."""
    epochs: int | None = None
    """Passes over each rollout: by default 1."""
    inherit: Annotated[bool, _INHERIT] = True


@command()
@dataclass(frozen=True, kw_only=True)
class Train(Common, Schedule, Launch):
    """Train a model. With no flags: GRPO on sums with SmolLM2-135M-Instruct.

    Example: jaxrl-llm train dcpo --model Qwen/Qwen2.5-0.5B-Instruct --data gsm8k.jsonl
    --steps 100 --out runs/first
    """

    method: tyro.conf.Positional[str | None] = setting(None, names_files=True, metavar="METHOD")
    """bnpo, dcpo, mo-grpo, bpco, bvpo, or a baseline: grpo (the default), dr-grpo, dapo, gdpo,
    gspo, cispo, dppo, sapo, gmpo, maxrl, rloo, remax, reinforce, reinforce-pp,
    reinforce-pp-baseline, ppo, decoupled-ppo, vapo, dpo, simpo, sft, distill. Or FILE.py:NAME for
    your own."""
    preset: Annotated[str | None, tyro.conf.arg(metavar="NAME", help=_PRESET_HELP)] = setting(
        None, repeated_by_config=False
    )
    seed: int = 0
    """Fixes the order of the prompts and every random draw."""
    out: str | None = setting(None, repeated_by_config=False)
    """The run folder, or a gs:// or s3:// prefix: by default a new folder under runs/. The same
    one resumes its run."""


@command()
@dataclass(frozen=True, kw_only=True)
class PlanCommand(Train, LaneLimits):
    """Find a command's memory and time on TPUs or GPUs, with none present, and a set-up for it.

    Example: jaxrl-llm plan --preset bnpo-1.5b --topology h100:8
    """

    method: tyro.conf.Positional[str | None] = setting(None, names_files=True, metavar="METHOD")
    """A method, as for train."""
    methods: tyro.conf.Positional[tuple[str, ...]] = setting(
        (), names_files=True, metavar="METHOD ..."
    )
    """Further methods, to plan a sweep of them all."""
    topology: str
    """A TPU slice as in v5e:4x4 (v4, v5e, v5p, v6e, tpu7x), or GPUs as in h100:8 (a100, h100, h200,
    b200)."""
    mean_prompt_tokens: float | None = None
    """A prompt's mean length, to estimate the time: by default --max-prompt-tokens / 4."""
    mean_new_tokens: float | None = None
    """A response's mean length, to estimate the time: by default --max-new-tokens / 4."""
    length_spread: float = 0.8
    """The standard deviation of the log of a response's length. With 0 all have the mean."""
    compile: bool = True
    """Take the memory from the chips' compiler, if it is installed. An estimate takes seconds."""
    grid: list[list[str]] = setting([], metavar="NAME=A,B,...")
    """Plan a sweep with these axes."""
    seeds: int = 1
    """Plan a sweep with this many seeds for each setting."""


@command()
@dataclass(frozen=True, kw_only=True)
class Sweep(Common, LaneLimits, Schedule, Launch):
    """Train a grid of hyperparameters times seeds as one compiled program.

    Example: jaxrl-llm sweep grpo mo-grpo --task bandit --grid lr=0.01,0.1 --seeds 8 --out runs/grid
    """

    methods: tyro.conf.Positional[tuple[str, ...]] = setting(
        ("grpo",), names_files=True, metavar="METHOD ..."
    )
    """One method as for train, or several to compare."""
    grid: list[list[str]] = setting([], metavar="NAME=A,B,...")
    """An axis: any setting of a method, temperature or lora_rank. METHOD:NAME=A,B is an axis of
    that method alone. Repeat for several."""
    seeds: int | None = None
    """Seeds for each setting, counting from 0: by default 1, or with --decide 4 to tune on."""
    decide: bool = False
    """Tune each method on the grid, then add fresh paired seeds until one is best, the gap is
    smaller than --margin, or --max-seeds are used."""
    metric: str | None = None
    """What --decide maximises: by default the held-out score if there is one, or the reward."""
    margin: float | None = None
    """For --decide, a gap in the metric that is too small to matter, such as 0.01 of accuracy."""
    max_seeds: int | None = None
    """The budget of --decide: fresh seeds for each method, from 8 to 512. By default 64."""
    out: str | None = setting(None, repeated_by_config=False)
    """The sweep's folder: by default a new one under runs/. The same one resumes its lanes, and
    gains any new ones. Each is a run, as in OUT:lr=0.1,seed=0."""
    checkpoint_every: int | None = setting(None, on_resuming="free")
    """Steps between checkpoints: by default only minutes count. The last step is saved too."""
    checkpoint_minutes: float = setting(SWEEP_CHECKPOINT_MINUTES, on_resuming="unstored")
    """Also save after a step that ends this long after the last checkpoint."""
