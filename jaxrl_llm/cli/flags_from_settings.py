"""The flags behind a run that recorded none, since Python or the first release started it."""

from collections.abc import Mapping
from typing import Any

from jaxrl_llm import methods, notes, rewards
from jaxrl_llm.cli import inheritance, values
from jaxrl_llm.errors import require
from jaxrl_llm.recipes import Recipe, configure, settings_of
from jaxrl_llm.run.folder import plain
from jaxrl_llm.run.identity import describe
from jaxrl_llm.settings import GROUPS, stored
from jaxrl_llm.storage.paths import AnyPath

# A mesh suited that run's devices, and stop strings are written otherwise as flags.
_SAME_NAME = (
    *("steps", "seed", "model", "teacher", "all_turns"),
    *(name for name in stored(*GROUPS) if name not in ("mesh", "stop")),
)
_DEVICE_TASKS = {
    "Bandit": "bandit",
    "Questions": "questions",
    "Reacher": "reacher",
    "RunningSum": "running-sum",
}


def _method_settings(recipe: Recipe, settings: Mapping[str, Any]) -> list[str]:
    """NAME=VALUE for `lr`, and for each other setting that is not the method's default."""
    recorded = {name: settings[name] for name in settings_of(recipe) if name in settings}
    defaults = plain(describe(configure(recipe)))
    return [f"{k}={x}" for k, x in recorded.items() if k == "lr" or x != defaults.get(k)]


def flags_from_settings(
    settings: Mapping[str, Any], typed: Mapping[str, Any], path: AnyPath
) -> dict[str, Any]:
    """What the settings say. The user must have `typed` the flags for code and files."""
    start = f"{path} was written from Python or by the first release, so it does not say where"
    require(settings.get("kind") == "run", f"{start} the sweep's parts came from. Use TOML.")
    flags = {name: settings[name] for name in _SAME_NAME if settings.get(name) is not None}
    flags["stop"] = [inheritance.as_typed(text) for text in settings.get("stop", ())]

    if shares := settings.get("data_weights"):
        flags["data_weights"] = shares

    name = str(settings["method"])
    built_in = name.replace("-", "_") in methods.__all__
    require(built_in or "method" in typed, f"{start} the method {name} is. Give FILE.py:NAME.")
    recipe = values.method(name if built_in else typed["method"])
    flags |= {"method": name, "set": _method_settings(recipe, settings)}

    task = settings["task"]
    if "rewards" not in settings:
        require(task in _DEVICE_TASKS, f"{start} the task {task} is. Repeat it from Python.")
        unused = ("model", "max_new_tokens", "max_prompt_tokens", "temperature", "dtype")
        notes.say(f"Note: --task {_DEVICE_TASKS[task]} has its default sizes.")
        return {k: x for k, x in flags.items() if k not in unused} | {"task": _DEVICE_TASKS[task]}
    environment, tools = settings.get("environment"), ", ".join(settings.get("tools", ()))
    if environment:
        require("env" in typed, f"{start} the environment {environment} is. Add --env.")
        if tools and "tools" not in typed:
            notes.say(
                f"Note: the run had the tools {tools}. Add --tools for any that {environment} "
                "does not bring itself."
            )
    elif tools:
        require("tools" in typed, f"{start} the tool {tools} is. Add --tools.")
    if task not in ("arithmetic", environment):
        require(
            "data" in typed,
            f"{start} its data ({task}) is. Add --data, and any flags that chose its split, "
            "columns or held-out prompts.",
        )
    for flag in ("reward", "monitor"):
        implied = ("preferred", "right_sum", environment)
        names = [x for x in settings[f"{flag}s"] if x not in implied]
        own = [x for x in names if x not in rewards.__all__]
        require(flag in typed or not own, f"{start} the {flag} {', '.join(own)} is. Add --{flag}.")
        flags[flag] = names
    return flags
