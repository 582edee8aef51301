"""Go on from a folder of an earlier release as that release would have."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from jaxrl_llm import methods
from jaxrl_llm._formats import has_steps, is_earlier, read_settings
from jaxrl_llm._paths import Place, at
from jaxrl_llm.method import SETTINGS, Method
from jaxrl_llm.policies import Policy
from jaxrl_llm.run.progress import Progress
from jaxrl_llm.step.state import State

# The first release kept these two for DCPO even when its dynamic clipping was switched off.
_DCPO_BOUNDS = {"eps_low": 0.16, "dual_clip": 10.0}


def earlier_defaults(out: Place | None) -> dict[str, Any]:
    """The settings that the run or sweep in `out` had by default, and that have others now."""
    folder = at(out or "")
    if not (out and (folder / "config.json").is_file()):
        return {}
    saved = read_settings(folder)
    method, *others = saved.get("methods", [saved])
    switches = saved.get("axes", {}).get("dynamic_clipping", [method.get("dynamic_clipping")])
    if others or method.get("method") != "dcpo" or False not in switches:
        return {}
    return {name: x for name, x in _DCPO_BOUNDS.items() if method.get(name) == x}


def rate_in(out: Place | None, method: str) -> Any:
    """The learning rate that `method` has in the run or the sweep in `out`, if there is one."""
    folder = at(out or "")
    if not (out and (folder / "config.json").is_file()):
        return None
    saved = read_settings(folder)
    rates = (x.get("lr") for x in saved.get("methods", [saved]) if x.get("method") == method)
    return next(rates, None)


def as_before(method: Method, out: Place | None) -> Method:
    """`method` with those settings in place of today's defaults."""
    if method.name != "dcpo" or method.hyperparameters.get("dynamic_clipping", True):
        return method
    usual = methods.dcpo(dynamic_clipping=False)
    today = usual.hyperparameters
    earlier = earlier_defaults(out)
    earlier = {
        name: x for name, x in earlier.items() if method.hyperparameters[name] == today[name]
    }
    if not earlier:
        return method
    settings = {
        name: x for name in SETTINGS if (x := getattr(method, name)) != getattr(usual, name)
    }
    return methods.dcpo(**{**method.hyperparameters, **settings, **earlier})


def has_stacked_optimizer(
    settings: Mapping[str, Any], out: Place | None, progress: Progress
) -> bool:
    """Whether the run in `out` must go on giving its optimiser all the layers stacked in one array.

    Earlier releases did that. `settings` says whether a new run would give it separate tensors.
    The state of such an optimiser as Muon cannot be converted, so the run goes on as it began.
    """
    folder = at(out or "")
    if not (out and settings.get("optimizer_by_tensor") and (folder / "config.json").is_file()):
        return False
    if read_settings(folder).get("optimizer_by_tensor") or not has_steps(folder):
        return False
    progress.warn(
        f"{out} began when an optimiser was given stacked layers, and goes on that way. That "
        "matters if yours looks at a tensor's shape or norm, as Muon, Adafactor and LAMB do. To "
        "give it each matrix alone, train into a new folder."
    )
    return True


def never_thought(settings: Mapping[str, Any], policy: Callable[[], Policy]) -> bool:
    """Whether a stored run says that it left room for a trace, but closed it in every prompt.

    Earlier releases left `thinking=True` to the chat template, and some close the trace by default.
    """
    if not (is_earlier(settings) and settings.get("thinking")):
        return bool(settings.get("never_thought"))
    tokenizer = getattr(policy(), "tokenizer", None)
    return bool(tokenizer and tokenizer.closes_trace_by_default)


def with_its_prompts(policy: Policy, stored: Mapping[str, Any]) -> tuple[Policy, dict[str, Any]]:
    """The policy to resume `stored` with, and any settings to record in place of that policy's."""
    if getattr(policy, "thinking", False) and never_thought(stored, lambda: policy):
        return policy.replace(thinking=False), {"thinking": True, "never_thought": True}
    return policy, {}


def built_upon(settings: Mapping[str, Any], saved: Sequence[int]) -> list[int]:
    """The checkpoints to keep for good, when a run that an earlier release wrote goes on.

    That release's runs held no copy of a run that they started from. So once a run had finished,
    others may rely on its checkpoints.
    """
    return list(saved) if max(saved) == settings.get("stopped_at", settings["steps"]) else []


def is_first_release(settings: Mapping[str, Any]) -> bool:
    return "method_probe" not in settings


def state_today(state: State) -> State:
    """Forget the remembered reference log-probs of the data's pairs, which are computed again.

    The first release also counted whatever a chat template writes after a reply's last token.
    """
    return state if state.reference is None else state._replace(reference=state.reference * np.nan)
