"""What makes two runs the same run, so that one may go on from the other's folder."""

import inspect
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax import Array

from jaxrl_llm.method import SETTINGS, Method, is_stale
from jaxrl_llm.policies.base import Policy, digest
from jaxrl_llm.policies.limits import Unset
from jaxrl_llm.run import earlier_code, migrations, user_code
from jaxrl_llm.run.dry_run import NO_OWN_INPUTS, OwnInputs, probe, wide_probe
from jaxrl_llm.settings import EpisodeLimits, Generation, Prompting, stored
from jaxrl_llm.step import by_tensor
from jaxrl_llm.step.numbers import numbers_of, with_numbers
from jaxrl_llm.step.setup import Needs
from jaxrl_llm.storage.formats import FREE_SETTINGS, differing, is_earlier


def describe(method: Method) -> dict[str, Any]:
    """A method's settings, as a run folder records them."""
    fields = {name: getattr(method, name) for name in SETTINGS}
    if not is_stale(method):  # it does nothing then, and earlier folders lack it
        del fields["importance_cap"]
    if not method.carry:
        del fields["max_staleness"], fields["keep_cache"]
    if method.critic:
        fields |= {
            "privileged": method.critic.privileged,
            "critic_optimizer": method.critic.optimizer,
        }
    return {"method": method.name, **method.hyperparameters, **fields}


def describe_optimizers(methods: Sequence[Method], policy: Policy) -> dict[str, Any]:
    """Whether any optimiser gets the model's tensors one by one, which shapes its state."""
    is_used = any(by_tensor.is_used_by(method, policy) for method in methods)
    return {"optimizer_by_tensor": True} if is_used else {}


def describe_for_evaluation(method: Method, policy: Policy) -> dict[str, Any]:
    """What `eval` must know of a run, beyond its settings. `policy` has the user's own limits."""
    facts = {
        "fitted_limit": isinstance(policy.max_new_tokens, Unset),
        "answers_only": Needs.of(method).pairs,
    }
    return {name: True for name, x in facts.items() if x}


def describe_teacher(teacher: Policy | None) -> dict[str, Any]:
    if teacher is None:
        return {}
    return {"teacher": getattr(teacher, "name", ""), "teacher_weights": digest(teacher)}


def probed(
    method: Method, objectives: int, num_prompts: int, own: OwnInputs = NO_OWN_INPUTS
) -> tuple[Array, Array]:
    """The numbers of `probe` and of `wide_probe`, computed in one compiled program."""

    def probes(numbers: Mapping[str, Array]) -> tuple[Array, Array]:
        traced = with_numbers(method, numbers)
        # The first release always probed with two prompts, which a variable may not suit.
        first = probe(traced, objectives, num_prompts if method.variables else 2, own)
        return first, wide_probe(traced, objectives, num_prompts, own)

    return jax.jit(probes)(numbers_of(method))


def describe_code(
    methods: Sequence[Method], task: Any, num_prompts: int, own: Sequence[OwnInputs]
) -> dict[str, Any]:
    """The values of `CODE_SETTINGS`: what the methods compute, and the user's source behind it.

    `earlier_code` is what releases up to 0.2.0 would have recorded, to compare with their folders.
    `own` has each method's own inputs.
    """
    objectives = len(task.reward_names)
    each = (probed(x, objectives, num_prompts, y) for x, y in zip(methods, own, strict=True))
    first, second = zip(*each, strict=True)
    unused_in_training = ("diagnostics", "hyperparameters")
    parts = [x for each in methods for k, x in vars(each).items() if k not in unused_in_training]
    rewards = task.rewards, _of_episodes(task)
    return {
        "method_code": np.concatenate(first),
        "method_probe": np.concatenate(second),
        "method_source": user_code.sources(*parts),
        "reward_source": user_code.digest(*rewards),
        "earlier_code": {
            "method": earlier_code.digest(*parts),
            "reward": earlier_code.digest(*rewards),
        },
    }


def _of_episodes(task: Any) -> list[Any]:
    """A task's tools, and its environment's methods."""
    environment = getattr(task, "environment", None)
    members = inspect.getmembers(environment, inspect.isfunction)
    return [*getattr(task, "tools", ()), environment, *(function for _, function in members)]


def changes(before: Mapping[str, Any], now: Mapping[str, Any]) -> list[str]:
    """The ways in which the settings `now` would train otherwise than those from `before`."""
    if found := changed_settings(before, now):
        if migrations.is_first_release(before) and before.get("data") != now.get("data"):
            found.append(
                "if the data's file is the same, the first release left out text or rows that are "
                "now read, and you can go on from this run's weights with --model"
            )
        return found
    for name in ("method_code", "method_probe"):
        old, new = (np.array(x.get(name, []), float) for x in (before, now))
        same = old.shape == new.shape and np.allclose(old, new, 1e-3, 0, equal_nan=True)
        if old.size and new.size and not same:
            return ["the method's advantage, loss, optimiser or schedule has changed"]
    return _edits_to_the_method(before, now)


def _edits_to_the_method(before: Mapping[str, Any], now: Mapping[str, Any]) -> list[str]:
    if "method_source" not in before:
        return []
    if is_earlier(before):
        if migrations.has_its_method_code(before, now):
            return []
        return ["the method's code has changed (config.json has the old code)"]
    if edited := set(before["method_source"]) ^ set(now["method_source"]):
        lines = [line for text in sorted(edited) for line in text.splitlines()]
        line = next((x for x in lines if lines.count(x) == 1), lines[0]).strip()
        return [f"the method's code has changed at `{line:.100}` (config.json has the old code)"]
    return []


def rewards_were_edited(before: Mapping[str, Any], now: Mapping[str, Any]) -> bool:
    """Whether the code of a reward, a tool or the environment, or a value it reads, differs."""
    if "reward_source" not in before:
        return False
    return bool(before["reward_source"] != migrations.reward_source(before, now))


def scores_differ(before: Mapping[str, Any], now: Mapping[str, Any]) -> bool:
    """Whether two runs ask other questions, ask them otherwise or grade them otherwise."""
    names = {"data", "rewards", "reward_settings", *stored(Prompting, Generation, EpisodeLimits)}
    return bool(names & differing(before, now).keys()) or rewards_were_edited(before, now)


def changed_settings(before: Mapping[str, Any], now: Mapping[str, Any]) -> list[str]:
    """A phrase for each setting that has changed and may not change when a run resumes."""
    free = set(FREE_SETTINGS)
    if "rewards" in now:  # a text task is named after its file, and `data` covers the rows
        free.add("task")
    found = []
    for name, (old, new) in differing(before, now).items():
        if name in free:
            continue
        if name == "methods" and old and new and len(old) == len(new):  # of a sweep
            found += [x for pair in zip(old, new, strict=True) for x in changed_settings(*pair)]
        else:
            found.append(f"{name} was {old!r} and is now {new!r}")
    return found


def cautions(before: Mapping[str, Any], now: Mapping[str, Any]) -> list[str]:
    """Changes that are allowed, or cannot be ruled out, and that the user should know of."""
    found = []
    if rewards_were_edited(before, now):
        what = "A reward's code"
        if now.get("tools") or now.get("environment"):
            what = "The code of a reward, a tool or the environment"
        found.append(f"{what} has changed. The steps so far keep their old rewards.")
    if now.get("method_source") and "method_source" not in before:
        found.append(
            "This folder has no record of your method's code, so an edit since it was written "
            "may go unnoticed. If you made one, choose another out."
        )
    return found
