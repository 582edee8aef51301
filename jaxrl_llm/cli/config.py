"""Flags that come from a preset, a TOML file or a run's config.json, which typed flags amend."""

import dataclasses
import difflib
import json
import shlex
import tomllib
import typing
from collections.abc import Sequence
from typing import Any, Literal, TypeAlias

import tyro

from jaxrl_llm import notes, settings
from jaxrl_llm.cli import presets
from jaxrl_llm.cli.flags import Common, PlanCommand, Sweep
from jaxrl_llm.errors import InputError, require
from jaxrl_llm.storage.paths import AnyPath, at
from jaxrl_llm.storage.urls import hiding_judge_url

Saved: TypeAlias = dict[str, Any]
"""The values of flags, by their names with underscores."""
_ASSIGNMENTS = ("set", "grid")  # each a list of NAME=VALUE


def changed(flags: Common) -> Saved:
    """The flags that do not have their default values."""
    defaults = settings.defaults(type(flags))
    return {name: getattr(flags, name) for name, x in defaults.items() if getattr(flags, name) != x}


def amended(flags: Common, words: Sequence[str]) -> Common:
    """The command `words`, which alone gave `flags`, on top of its config and its preset."""
    typed, saved = changed(flags), Saved()
    if flags.config:
        saved = _for_command(_read(at(flags.config), typed), flags, words[0], flags.config)
        notes.say(f"{flags.config} gives: {_shown(hiding_judge_url(saved))}")
    if fork := typed.get("fork", saved.get("fork")):
        saved = _on_top(_of_parent(fork, flags, words[0], saved | typed), saved)
    if name := typed.get("preset", saved.get("preset")):
        preset = presets.flags_of(name, saved | typed)
        notes.say(f"The preset is: {shlex.join(presets.words(preset))}")
        # The method that was named may be one of the paper's baselines, and the preset knows which.
        typed.pop("method", None)
        saved.pop("method", None)
        saved = _on_top(preset, saved)
    if "method" in typed:  # which `plan` takes in place of a sweep's
        saved.pop("methods", None)
    if not saved:
        return flags

    kinds = typing.get_type_hints(type(flags))
    saved = {k: _converted(k, x, kinds[k]) for k, x in not_replaced(saved, typed).items()}
    lists = [name for name, kind in kinds.items() if typing.get_origin(kind) is list]
    # With the saved values as the defaults, a flag wins even if it is typed with its usual value.
    default = dataclasses.replace(flags, **saved | Saved({name: [] for name in lists}))
    merged = tyro.cli(type(flags), args=words[1:], default=default)
    decided: Saved = {name: [*saved.get(name, []), *getattr(flags, name)] for name in lists}
    if "method" in saved:
        decided["method"] = saved["method"]
    return dataclasses.replace(merged, **decided)


def _on_top(earlier: Saved, later: Saved) -> Saved:
    earlier = not_replaced(earlier, later)
    return earlier | later | {"set": [*earlier.get("set", []), *later.get("set", [])]}


def _of_parent(fork: str, flags: Common, command: str, own: Saved) -> Saved:
    """The flags that a fork takes from its parent, or from its own folder once it has begun."""
    from jaxrl_llm.method import SETTINGS
    from jaxrl_llm.run.forking import settings_folder

    folder = settings_folder(fork, own.get("out"))
    saved = _for_command(_read(folder, own), flags, command, str(folder))
    before, now = (x.get("methods") or (x.get("method"),) for x in (saved, own))
    # Another method may lack the parent's own settings, or mean something else by them.
    if any(now) and not {*now} & {x or "grpo" for x in before}:
        saved["set"] = [text for text in saved.get("set", []) if _name_in(text) in SETTINGS]
    notes.say(f"{folder} gives: {_shown(hiding_judge_url(saved))}")
    return saved


def _converted(name: str, value: Any, kind: Any) -> Any:
    """A saved value as the flag `name` holds it. tyro checks only the values that are typed."""
    if kind is bool or typing.get_origin(kind) is tuple:
        return value
    if typing.get_origin(kind) is list:
        each = value if isinstance(value, list) else [value]
        return [_converted(name, x, *typing.get_args(kind)) for x in each]
    is_union = typing.get_origin(kind) not in (None, Literal)
    wanted, *or_none = typing.get_args(kind) if is_union else [kind]
    text, flag = str(value), f"--{name.replace('_', '-')}"
    if or_none and text == "None":
        return None
    if choices := typing.get_args(wanted):
        require(text in choices, f"{flag} takes one of {', '.join(choices)}, not {value!r}.")
        return text
    try:
        return wanted(text)
    except ValueError:
        number = "a whole number" if wanted is int else "a number"
        raise InputError(f"{flag} takes {number}, not {value!r}.") from None


def _name_in(assignment: str) -> str:
    return assignment.partition("=")[0].strip().replace("-", "_")


def _goes_with_old_data(name: str, value: Any, sources: Sequence[str]) -> bool:
    """Whether to leave out an earlier flag when `sources` replace the data that it came with.

    A filter stays while there is data. A split or config is left out if the sources are all single
    files, and references if none is a .txt file, since those sources would refuse them. Weights
    stay if there are as many sources as before.
    """
    if name == "data_weights":
        return len(str(value).split(",")) != len(sources)
    if name in ("split", "data_config"):
        return all(at(source).is_file() for source in sources)
    if name == "references":
        from jaxrl_llm.data.file_rows import format_of

        return all(format_of(at(source)) != ".txt" for source in sources)
    return name == "where" and not sources


def not_replaced(earlier: Saved, later: Saved) -> Saved:
    """What remains of `earlier` flags. `--lr`, `--set lr=` and `--grid lr=` replace each other."""
    assignments = [*later.get("set", [])]
    for axes in later.get("grid", []):
        assignments += [axes] if isinstance(axes, str) else axes
    replaced = {*later, *map(_name_in, assignments)} - {*_ASSIGNMENTS}
    if replaced & {"data", "task"}:
        replaced |= {"data", "task"}
        stale = {
            name: value
            for name, value in earlier.items()
            if value
            and name not in replaced
            and _goes_with_old_data(name, value, later.get("data", []))
        }
        if earlier.get("data") and stale:
            replaced |= {*stale}
            notes.say(
                f"Note: {_shown(stale)} is not used, since the data that it was for is replaced."
            )
    servers = {(*x["judge_url"].split("/")[:3],) for x in (earlier, later) if x.get("judge_url")}
    if len(servers) > 1:
        replaced.add("judge_key_env")  # that key was named for another server
    kept = {name: value for name, value in earlier.items() if name not in replaced}
    for name in _ASSIGNMENTS:
        if name in kept:
            kept[name] = [text for text in kept[name] if _name_in(text) not in replaced]
    return kept


def _shown(saved: Saved) -> str:
    words: list[str] = []
    for name, value in saved.items():
        flag, values = name.replace("_", "-"), value if isinstance(value, list | tuple) else [value]
        if name in ("method", "methods"):
            words = [*values, *words]
        elif isinstance(value, bool):
            words.append(f"--{flag}" if value else f"--no-{flag}")
        else:
            words += [f"--{flag}={each}" for each in values]
    return shlex.join(words)


def _read(path: AnyPath, typed: Saved) -> Saved:
    if path.is_dir():
        path /= "config.json"
    try:
        text = path.read_text(encoding="utf-8-sig")
        found = json.loads(text) if path.suffix.lower() == ".json" else tomllib.loads(text)
    except OSError as error:
        raise InputError(
            f"Cannot read {path}: {error.strerror or 'no such object'}. Check the path."
        ) from None
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 text. Save it again as UTF-8.") from None
    except InputError:
        raise
    except ValueError as error:
        raise InputError(
            f"Cannot read {path}: {error}. --config takes a run's config.json, or TOML with lines "
            """such as steps = 20 and data = 'a.jsonl'."""
        ) from None
    if path.suffix.lower() != ".json":
        return found
    from jaxrl_llm.storage.formats import kept_copies, require_known

    require(
        isinstance(found, dict) and {"format_version", "settings"} <= {*found},
        f"{path} is not the config.json of a run or a sweep. Write other settings as TOML.",
    )
    require_known(found["format_version"], path)
    copies = kept_copies(path.parent)  # a run that it started from may have gone on since
    if "flags" in found:
        return dict(found["flags"]) | copies
    from jaxrl_llm.cli.flags_from_settings import flags_from_settings

    return flags_from_settings(found["settings"], typed, path) | copies


def _for_command(given: Saved, flags: Common, command: str, file: str) -> Saved:
    """A file's values, checked and in the form of this command's flags."""
    own, any_command = settings.defaults(type(flags)), settings.defaults(PlanCommand, Sweep)
    del any_command["config"]
    saved = Saved()
    for key, value in given.items():
        name = key.replace("-", "_")
        if name not in any_command:
            close = difflib.get_close_matches(name, any_command, 1)
            raise InputError(
                f"{file} sets {key}, which is not a flag. "
                + (f"Did you mean {close[0]}? " if close else "")
                + "A setting of the method goes under [set]."
            )
        if name in ("method", "methods"):
            plans_sweep = isinstance(flags, PlanCommand) and name == "methods"
            name = "methods" if isinstance(flags, Sweep) or plans_sweep else "method"
        require(name not in saved, f"{file} sets {key} twice. Keep one.")
        if name in own:
            saved[name] = _as_flag(name, value, own[name], f"{key} in {file}")
        else:
            notes.say(f"Note: {command} does not use {key} from {file}.")
    return saved


def _as_flag(name: str, value: Any, default: Any, place: str) -> Any:
    if name in (*_ASSIGNMENTS, "mesh") and isinstance(value, dict):
        pairs = []
        for key, x in value.items():
            if name == "grid" and isinstance(x, dict):  # the axes of the method `key`
                pairs += [f"{key}:{axis}" for axis in _as_flag(name, x, default, place)]
            elif name == "grid" and isinstance(x, list):
                pairs.append(f"{key}={','.join(map(str, x))}")
            else:
                pairs.append(f"{key}={x}")
        return ",".join(pairs) if name == "mesh" else pairs
    values = value if isinstance(value, list) else [value]
    if name == "data_weights":
        return ",".join(map(str, values))
    if name == "held_out" and type(value) is int:
        return [str(value)]
    if isinstance(default, list | tuple) or name == "method":
        require(all(isinstance(x, str) for x in values), f"{place} must be text in quotes.")
        if name == "method":
            require(len(values) == 1, f"{place} must name one method. Use sweep for several.")
            return values[0]
        return tuple(values) if name == "methods" else values
    if isinstance(default, bool):
        require(isinstance(value, bool), f"{place} must be true or false, not {value!r}.")
    else:
        require(
            not isinstance(value, bool | list | dict),
            f"{place} must be one number or text, not {value!r}.",
        )
    return value


def _absolute(text: str) -> str:
    """`text` with the whole path of the file that it names, as it is or in FILE.py:NAME."""
    if text.startswith("model:"):
        return f"model:{_absolute(text.removeprefix('model:'))}"
    path, colon, name = text.rpartition(":") if ".py:" in text else (text, "", "")
    place = at(path)
    if place.exists() or (place.parent / "checkpoints").is_dir():  # the second is RUN/best
        return f"{place.resolve()}{colon}{name}"
    return text


def recorded(flags: Common) -> Saved:
    """The flags to keep in config.json, so that `--config` repeats the command from any folder."""
    roles = settings.roles(type(flags))
    saved = {name: x for name, x in changed(flags).items() if roles[name].repeated_by_config}
    if "grid" in saved:
        saved["grid"] = [axis for axes in saved["grid"] for axis in axes]
    for name in [name for name in saved if roles[name].names_files]:
        texts = [saved[name]] if isinstance(saved[name], str) else saved[name]
        if name in ("method", "methods", "reward", "monitor"):  # a plain word is a built-in one
            whole = [_absolute(x) if ":" in x else x for x in texts]
        else:
            whole = [x if name == "held_out" and x.isdecimal() else _absolute(x) for x in texts]
        saved[name] = whole[0] if isinstance(saved[name], str) else whole
    return hiding_judge_url(saved)
