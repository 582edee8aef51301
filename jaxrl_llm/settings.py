"""The settings that Python and the command share, each declared once, in groups.

A field's docstring is its flag's help, and `setting` says how stored runs treat it. The flags, and
every list of settings' names, are derived from these fields. Nothing here imports JAX, so that
`--help` is quick. A method's own settings, such as `lr`, are the parameters of its recipe.
"""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal


@dataclass(frozen=True)
class Role:
    """How a setting is treated. A field that is declared without `setting` has these defaults.

    Attributes:
        on_resuming: A run's folder stores the setting and refuses another value (`"compared"`),
            stores it and takes any value (`"free"`), or does not store it (`"unstored"`).
        inherited: Which commands take its value from a run that is given as `--model`.
        repeated_by_config: Whether `--config RUN` repeats the flag.
        names_files: Whether the flag may name files, whose paths are checked and made absolute.
        metavar: What stands for the flag's value in the help.
        flag_type: The flag's type, if it is not the field's.
    """

    on_resuming: Literal["compared", "free", "unstored"] = "compared"
    inherited: Literal["never", "by eval", "always"] = "never"
    repeated_by_config: bool = True
    names_files: bool = False
    metavar: str | None = None
    flag_type: Any = None


def setting(default: Any, **role: Any) -> Any:
    """Declare a field with its default and its `Role`. A list is a flag that may be repeated."""
    metadata = {"role": Role(**role)}
    if isinstance(default, list):
        return dataclasses.field(default_factory=default.copy, metadata=metadata)
    return dataclasses.field(default=default, metadata=metadata)


@dataclass(frozen=True, kw_only=True)
class Prompting:
    """How a row of the data becomes a prompt. These are keywords of `TextTask`."""

    system: str | None = setting(None, inherited="always")
    """A system message for every prompt that has none."""
    instruction: str | None = setting(None, inherited="always")
    """Text to end every question with, such as how to write the answer."""
    chat: bool = setting(False, inherited="always")
    """Send text in a `prompt` column as a user's message. Without this it is sent as it is."""


@dataclass(frozen=True, kw_only=True)
class EpisodeLimits:
    """The bounds of an episode. These are keywords of `TextTask`."""

    max_turns: int | None = setting(None, inherited="by eval")
    """The most turns that the model has in an episode. --max-new-tokens bounds the whole of one."""
    max_turn_tokens: int | None = setting(None, inherited="by eval")
    """A turn that has this many tokens is closed, and played as it stands."""
    tool_seconds: float = setting(30.0, on_resuming="unstored")
    """A tool that takes longer gives the model an error in place of its result."""


@dataclass(frozen=True, kw_only=True)
class Generation:
    """How a model writes its responses. These are keywords of `policies.language_model`."""

    max_new_tokens: int | None = setting(None, inherited="by eval")
    """The longest response, or episode with its observations: by default fitted to the data and
    the model's context, and usually 1024 if the model samples. On sums it is 16."""
    max_prompt_tokens: int | None = None
    """Longer prompts are dropped and counted: by default, those that the context cannot hold."""
    temperature: float = 1.0
    """The temperature of sampling. The log-probs that are trained on use it too."""
    top_k: int | None = None
    """Sample among this many likeliest tokens."""
    top_p: float | None = None
    """Sample among the likeliest tokens that hold this much probability."""
    dtype: Literal["float32", "bfloat16"] | None = None
    """The type to compute in: by default float32 on a CPU and bfloat16 elsewhere."""
    thinking: bool = setting(True, inherited="always")
    """--no-thinking ends each prompt with an empty trace, for Qwen3 and R1-Distill."""
    stop: list[str] = setting([], inherited="always", metavar="TEXT")
    r"""End a response at this text, which is cut from it unless it closes something, as </answer>
    does. \n is a new line. Repeat for several."""


@dataclass(frozen=True, kw_only=True)
class Loading:
    """How a model is set up for training. These are keywords of `policies.language_model`."""

    attention: Literal["plain", "cudnn", "splash"] | None = setting(None, on_resuming="unstored")
    """The kernels for attention and experts: by default an accelerator's own, in bfloat16."""
    shapes: Literal["fitted", "fixed"] | None = setting(None, on_resuming="unstored")
    """With fitted, the default, the sampler drops rows as responses end and checks drafts in idle
    ones, which speeds it up. With fixed it does neither, and compiles sooner."""
    lora_rank: int | None = None
    """Train LoRA adapters of this rank and leave the model's weights frozen."""
    lora_alpha: float | None = None
    """Adapters are scaled by alpha / rank. By default alpha is twice the rank."""


@dataclass(frozen=True, kw_only=True)
class Devices:
    """How a step's work is divided. These are keywords of `train`."""

    mesh: Any = setting(None, on_resuming="free", flag_type=str | None)
    """Sizes of the axes data, fsdp, expert and tensor, as in fsdp=8,tensor=2: by default some
    that fit, which are printed."""
    micro_batch: int | None = setting(None, on_resuming="free")
    """Give a micro-batch room for this many of the longest responses. Lower it to save memory."""
    sample_batch: int | None = setting(None, on_resuming="free")
    """Give the sampler memory for this many groups of the greatest length, over all devices."""
    sampler_devices: int | None = setting(None, on_resuming="unstored")
    """With --set lag=K, this many devices only sample. The others train, as --mesh says."""


@dataclass(frozen=True, kw_only=True)
class Schedule:
    """When a run saves, evaluates and stops, and what it logs. Keywords of `train` and `sweep`."""

    checkpoint_every: int | None = setting(None, on_resuming="free")
    """Steps between checkpoints: by default 20 with a language model. The last is saved too."""
    checkpoint_minutes: float = setting(10.0, on_resuming="unstored")
    """Also save after a step that ends this long after the last checkpoint."""
    keep_checkpoints: int | None = setting(None, on_resuming="free")
    """How many of the newest to keep: by default 2. Each loads as OUT/checkpoints/STEP."""
    keep_best: bool = setting(False, on_resuming="free")
    """Also keep the checkpoint with the best held-out score, which loads as OUT/best."""
    eval_every: int | None = setting(None, on_resuming="free")
    """Steps between held-out evaluations, besides those at the start and the end."""
    eval_samples: int = setting(0, on_resuming="free")
    """Responses to draw for each held-out prompt, for avg@k, pass@k and majority vote."""
    patience: int | None = setting(None, on_resuming="free")
    """Stop once this many held-out evaluations in a row have not beaten an earlier one."""
    track: list[Literal["tensorboard", "wandb"]] = setting([], on_resuming="unstored")
    """Send the metrics there too. Repeat for both."""
    profile: bool = setting(False, on_resuming="unstored", repeated_by_config=False)
    """Write a trace of the second step into the run folder, for Perfetto or XProf."""


SWEEP_CHECKPOINT_MINUTES = 1.0  # a sweep has no default number of steps between checkpoints
TUNING_SEEDS, MAX_SEEDS = 4, 64  # the defaults of `tune` and `decide`


@dataclass(frozen=True, kw_only=True)
class LaneLimits:
    """How many of a sweep's lanes train at once. These are keywords of `sweep`."""

    max_lanes: int | None = setting(None, on_resuming="unstored")
    """The most lanes to train at once: by default as many as fit."""
    memory_gb: float | None = setting(None, on_resuming="unstored")
    """The memory to use on each device: by default most of what is free."""


_OF_ONE_START: dict[str, Any] = {"on_resuming": "unstored", "repeated_by_config": False}


@dataclass(frozen=True, kw_only=True)
class Hosts:
    """How several hosts find each other. These are keywords of `join_hosts`."""

    coordinator: str | None = setting(None, **_OF_ONE_START, metavar="HOST:PORT")
    """Host 0's address, for several hosts that are not a TPU pod or a Slurm or Kubernetes job."""
    hosts: int | None = setting(None, **_OF_ONE_START)
    """With --coordinator: how many hosts there are. 1 runs alone, also under a launcher."""
    host_id: int | None = setting(None, **_OF_ONE_START)
    """With --coordinator: this host's number, from 0."""
    wait_minutes: float = setting(15.0, **_OF_ONE_START)
    """How long to wait at the start for the other hosts."""


GROUPS = (Prompting, EpisodeLimits, Generation, Loading, Devices, Schedule, LaneLimits, Hosts)


def roles(*groups: type) -> dict[str, Role]:
    """The role of each setting in these groups, by its name."""
    return {x.name: x.metadata.get("role", Role()) for y in groups for x in dataclasses.fields(y)}


def defaults(*groups: type) -> dict[str, Any]:
    return {
        x.name: x.default_factory() if callable(x.default_factory) else x.default
        for group in groups
        for x in dataclasses.fields(group)
    }


def names(*groups: type) -> list[str]:
    return list(roles(*groups))


def stored(*groups: type) -> list[str]:
    """The names of those settings in these groups that a run's folder stores."""
    return [name for name, role in roles(*groups).items() if role.on_resuming != "unstored"]


def values(source: Any, *groups: type) -> dict[str, Any]:
    """These groups' settings, from a command's flags or from a function's `locals()`."""
    if isinstance(source, Mapping):
        return {name: source[name] for name in names(*groups)}
    return {name: getattr(source, name) for name in names(*groups)}
