"""What each command calls. Whatever is cheap to check comes before the model is loaded."""

import dataclasses
import datetime
import os
from pathlib import Path
from typing import Any

import jax
import platformdirs

import jaxrl_llm
from jaxrl_llm import policies, tasks
from jaxrl_llm.cli import values
from jaxrl_llm.cli.flags import Train
from jaxrl_llm.errors import require
from jaxrl_llm.method import configure
from jaxrl_llm.training.checks import rehearse
from jaxrl_llm.training.progress import Progress
from jaxrl_llm.training.settings import Settings, require_counts, require_seed

_SUMS_LR, _SUMS_TOKENS = 1e-5, 16


def _set_up() -> None:
    """Keep compiled programs between commands, and the libraries' chatter out of the output."""
    if not jax.config.values["jax_compilation_cache_dir"]:
        jax.config.update("jax_compilation_cache_dir", platformdirs.user_cache_dir("jaxrl_llm"))
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")


def _task(flags: Train) -> tasks.TextTask:
    options: dict[str, Any] = {"monitors": [values.reward(text) for text in flags.monitor]}
    if flags.reward:
        options["rewards"] = [values.reward(text) for text in flags.reward]
    if flags.system is not None:
        options["system"] = flags.system
    if flags.data is None:
        require(flags.held_out is None, "--held-out needs --data. The sums bring their own.")
        return dataclasses.replace(tasks.arithmetic(), **options)
    return tasks.from_file(flags.data, held_out=flags.held_out, chat=flags.chat or None, **options)


def _method_settings(flags: Train) -> dict[str, Any]:
    settings = {k: values.literal(v) for k, v in values.assignments("--set", flags.set).items()}
    for name in ("lr", "minibatches", "epochs"):
        if getattr(flags, name) is not None:
            require(name not in settings, f"Give {name} by --{name} or by --set, not both.")
            settings[name] = getattr(flags, name)
    return settings


def _policy(flags: Train, progress: Progress) -> policies.Policy:
    progress.say(f"Loading {flags.model} ...")
    names = ("max_new_tokens", "max_prompt_tokens", "temperature", "top_k", "top_p", "dtype")
    given = {name: getattr(flags, name) for name in names if getattr(flags, name) is not None}
    defaults = {} if flags.data else {"max_new_tokens": _SUMS_TOKENS}
    return policies.language_model(flags.model, **defaults | given)


def _new_folder(name: str) -> Path:
    return Path("runs") / f"{name}-{datetime.datetime.now():%Y%m%d-%H%M%S}"


def train(flags: Train) -> None:
    _set_up()
    progress, task, mesh = Progress(), _task(flags), values.mesh(flags.mesh)
    method = configure(values.method(flags.method), **_method_settings(flags))
    if flags.data is None and method.lr is jaxrl_llm.Method.lr:
        method = configure(method, lr=_SUMS_LR)
    require_counts(steps=flags.steps, checkpoint_every=flags.checkpoint_every)
    require_seed(flags.seed)
    sizes = Settings.checked(flags.prompts, flags.group, flags.micro_batch, mesh)
    rehearse(method, sizes, len(task.reward_names))
    policy, out = _policy(flags, progress), flags.out or _new_folder(method.name)
    progress.say(f"Training with {method.name} on {task.name}, into {out}")
    names = ("steps", "prompts", "group", "seed", "micro_batch", "checkpoint_every")
    options = {name: getattr(flags, name) for name in names}
    jaxrl_llm.train(method, policy, task, mesh=mesh, out=out, **options)
    progress.say(f"Done. The report is {out / 'report.html'}")
