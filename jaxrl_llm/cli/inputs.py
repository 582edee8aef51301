"""Build the task, the policy and the method's settings that the common flags describe."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

from jaxrl_llm import policies, tasks
from jaxrl_llm._formats import checkpoint_step, has_steps, read_flags, run_folder
from jaxrl_llm._paths import AnyPath, at
from jaxrl_llm.cli import episodes, inheritance, values
from jaxrl_llm.cli.data import Source
from jaxrl_llm.cli.flags import Common, Train
from jaxrl_llm.errors import require
from jaxrl_llm.method import Method
from jaxrl_llm.models.tokenizer import Tokenizer
from jaxrl_llm.policies.loading import settings_folder
from jaxrl_llm.recipes import Recipe, configure
from jaxrl_llm.run import migrations
from jaxrl_llm.run.progress import Progress
from jaxrl_llm.step.setup import Needs

_SUMS_TOKENS, _SUMS_LORA_LR = 16, 3e-4
_RUNNING_SUM_PAIRS_LR = 1e-4  # DPO, SimPO and BVPO are unstable at the rate of the other methods
_RATES = {
    "arithmetic": 1e-5,
    "bandit": 3e-3,
    "questions": 3e-2,
    "reacher": 3e-3,
    "running-sum": 1e-3,
}
_MODEL_FLAGS = (
    *("max_new_tokens", "max_prompt_tokens", "temperature", "top_k", "top_p", "dtype"),
    *("lora_rank", "lora_alpha", "thinking", "attention", "shapes"),
)
_DATA_FLAGS = (
    *(field.name for field in dataclasses.fields(Source)),
    *("held_out", "held_out_split", "held_out_references"),
)
_TEXT_FLAGS = (
    "model",
    "teacher",
    "reward",
    "monitor",
    "judge",
    "chat",
    "system",
    "instruction",
    "stop",
    "all_turns",
    *episodes.FLAGS,
    *_DATA_FLAGS,
    *_MODEL_FLAGS,
)


def _built_in(flags: Common) -> str | None:
    require(not (flags.task and flags.data), "Give --task or --data, not both.")
    require(not (flags.task and flags.env), "Give --task or --env, not both.")
    return None if flags.data or flags.env else flags.task or "arithmetic"


def _given(flags: Common) -> dict[str, Any]:
    """The settings that a run named by --model could supply."""
    given = {name: getattr(flags, name) for name in ("system", "instruction", "thinking")}
    if flags.data:
        given["chat"] = flags.chat
    return given | {"stop": inheritance.stop_strings(flags.stop)}


def inherited(flags: Common) -> inheritance.Inheritance:
    """What the run that --model names supplies, if it names one."""
    given, run = _given(flags), run_folder(flags.model)
    if checkpoint_step(flags.model) == 0 and not (read_flags(run) or {}).get("chat"):
        given.pop("chat", None)  # that run took it from its data's columns, as this one will
    return inheritance.of(flags.model, given, flags.inherit, getattr(flags, "out", None))


def resumed(flags: Common) -> AnyPath | None:
    """The folder `--out`, if it holds steps to go on from."""
    out = getattr(flags, "out", None)
    return at(out) if out and (at(out) / "config.json").is_file() and has_steps(at(out)) else None


def task(flags: Common, methods: Sequence[Method]) -> Any:
    """Unless a reward is named, offline methods get none, nor do those that learn without one."""
    name = _built_in(flags)
    if name and name != "arithmetic":
        for flag in _TEXT_FLAGS:
            require(
                getattr(flags, flag) == getattr(Common(), flag),
                f"--{flag.replace('_', '-')} does not apply to --task {name}, which brings its own "
                "policy and rewards. Remove one of the two.",
            )
        return getattr(tasks, name.replace("-", "_"))()
    options: dict[str, Any] = {"monitors": flags.monitor_functions()}
    options |= flags.episode_options() | {"all_turns": flags.all_turns}
    if rewards := flags.reward_functions():
        options["rewards"] = rewards
    asked = _given(flags) | inherited(flags).taken
    options |= {name: asked[name] for name in ("system", "instruction") if asked[name] is not None}
    is_count = flags.held_out and flags.held_out.isdecimal()
    if not flags.data:
        for flag in _DATA_FLAGS:
            require(
                getattr(flags, flag) == getattr(Common(), flag)
                or (flag == "held_out" and flags.env and is_count),
                f"--{flag.replace('_', '-')} needs --data.",
            )
        if not flags.env:
            return dataclasses.replace(tasks.arithmetic(), **options)
        if flags.held_out:
            options["held_out"] = int(flags.held_out)
        return tasks.from_environment(**options)
    options |= flags.options() | {name: getattr(flags, name) for name in _DATA_FLAGS[-3:]}
    if flags.held_out and is_count:
        options["held_out"] = int(flags.held_out)
    if not any(Needs.of(method).rewards for method in methods):
        options.setdefault("rewards", [])
    options["resuming"] = resumed(flags) is not None
    offline = all(method.offline for method in methods)
    return tasks.from_file(flags.data, chat=asked["chat"] or None, offline=offline, **options)


def model_options(flags: Common) -> dict[str, Any]:
    return {name: x for name in _MODEL_FLAGS if (x := getattr(flags, name)) is not None}


def policy_options(flags: Common) -> dict[str, Any]:
    if flags.data or flags.env or flags.tools:
        return model_options(flags)
    return {"max_new_tokens": _SUMS_TOKENS} | model_options(flags)


def policy(flags: Common, task: Any, progress: Progress, mesh: Any = None) -> Any:
    if isinstance(task, tasks.DeviceTask):
        progress.say(f"Preparing the policy for {flags.task} ...")
        return task.policy()  # type: ignore[attr-defined]
    if flags.teacher:  # compared before either model's weights are read
        own, other = (Tokenizer(settings_folder(x)) for x in (flags.model, flags.teacher))
        own.require_same_ids(other)
    episodes.check_model(task, flags.model)
    progress.say(f"Loading {flags.model} ...")
    from_run = inherited(flags)
    for note in from_run.notes:
        progress.say(note)
    asked = _given(flags) | from_run.taken
    options = policy_options(flags) | {name: asked[name] for name in ("thinking", "stop")}
    return policies.language_model(flags.model, mesh=mesh, **options)


def teacher(flags: Common, policy: Any, progress: Progress, mesh: Any = None) -> Any:
    """The teacher is scored at the policy's temperature, so a copy of the policy has no KL."""
    if not flags.teacher:
        return None
    progress.say(f"Loading the teacher {flags.teacher} ...")
    same = {name: getattr(policy, name) for name in ("temperature", "dtype", "shapes")}
    return policies.language_model(
        flags.teacher, max_new_tokens=1, attention=flags.attention, mesh=mesh, **same
    )


def steps(flags: Common, task: Any) -> int:
    default = 200 if isinstance(task, tasks.DeviceTask) else 20
    return default if flags.steps is None else flags.steps


def method_settings(flags: Common) -> dict[str, Any]:
    settings = {k: values.literal(v) for k, v in values.assignments("--set", flags.set).items()}
    for name in ("prompts", "group", "lr", "minibatches", "epochs"):
        if getattr(flags, name) is not None:
            require(name not in settings, f"Give {name} by --{name} or by --set, not both.")
            settings[name] = getattr(flags, name)
    return settings


def method(flags: Train) -> Method:
    with values.blaming([name := flags.method or "grpo"]):
        return configure(values.method(name), **method_settings(flags))


def at_task_rate(flags: Common, recipe: Recipe, example: Method) -> Recipe:
    """`recipe` with a built-in task's learning rate, unless its `example` has one of its own."""
    name = _built_in(flags)
    if name is None or example.lr is not Method.lr:
        return recipe
    rate = _SUMS_LORA_LR if flags.lora_rank else _RATES[name]
    began_at = migrations.rate_in(getattr(flags, "out", None), example.name)
    if name == "running-sum" and Needs.of(example).pairs and began_at != rate:
        rate = _RUNNING_SUM_PAIRS_LR
    if isinstance(recipe, Method):
        return configure(recipe, lr=rate)
    return functools.wraps(recipe)(lambda **own: configure(recipe, **{"lr": rate} | own))
