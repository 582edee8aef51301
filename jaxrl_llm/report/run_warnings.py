"""What usually goes wrong in a run, found in its logs. Each warning says what to try."""

import re
from collections.abc import Callable, Iterator

import numpy as np

from jaxrl_llm.report.logs import Logs

_DEVICE_TASKS = ("Bandit", "Questions", "Reacher", "RunningSum")


def _learns_from_ties(run: Logs, tied: float) -> bool:
    """Whether a teacher grades the tokens, or tied groups were given advantages."""
    used = run.recent("utilisation")  # the share of responses with an advantage
    return "kl_teacher" in run.metrics or bool(used.size and used.mean() > 1.01 - tied)


def _tied(run: Logs) -> Iterator[str]:
    tied = run.recent("tied_groups")
    if run.settings.get("group") == 1 or not tied.size:
        return
    if tied.mean() >= 0.9 and not _learns_from_ties(run, tied.mean()):
        yield (
            f"{tied.mean():.0%} of groups were tied in the last {tied.size} step(s), and got "
            "no advantage. Read the completions to check the reward. Then try "
            "harder prompts if all are right, easier ones if all are wrong, or a larger group."
        )


def _truncated(run: Logs) -> Iterator[str]:
    cut = run.recent("truncated")
    if cut.size and cut.mean() > 0.5:
        yield (
            f"{cut.mean():.0%} of completions were truncated in the last {cut.size} step(s), so "
            "the rewards mostly grade unfinished text. Raise max_new_tokens, or ask for shorter "
            "answers. If they never end, check the chat template."
        )


def _collapsed(run: Logs) -> Iterator[str]:
    entropy, recent = run.known("entropy"), run.recent("entropy")
    if entropy.size >= 10 and 0 <= recent.mean() < 0.1 * (start := entropy[:5].mean()):
        yield (
            f"Entropy collapsed from {start:.3g} to {recent.mean():.3g}, so the policy has almost "
            "stopped exploring. Unless it has solved the task, lower lr, or raise kl_coef or "
            "eps_high if the method has them."
        )


def _dominates(run: Logs, loud: str, quiet: str) -> bool:
    """Whether the advantage follows `loud`, and `quiet` hardly more than `loud` itself does."""
    pair = f"{loud}/correlation_with/{quiet}", f"{quiet}/correlation_with/{loud}"
    names = [f"{loud}/std", f"{quiet}/std", f"{loud}/correlation", f"{quiet}/correlation", *pair]
    found = [run.metrics[key] for name in names if (key := f"objective/{name}") in run.metrics]
    if len(found) != 5:  # a pair's correlation is logged under one of its two names
        return False
    table = np.stack(found)
    both_vary = (table[:2] > 0).all(0) & np.isfinite(table).all(0)
    if not both_vary.any():
        return False
    with_loud, with_quiet, mutual = table[2:, both_vary].mean(1)
    return bool(with_loud > 0.9 and with_quiet < min(0.7, mutual + 0.25))


def _dominated(run: Logs) -> Iterator[str]:
    stds = {name: run.known(f"objective/{name}/std") for name in reward_names(run)}
    for loud, std in stds.items():
        quiet = [f"{x!r} ({stds[x].mean():.3g})" for x in stds if _dominates(run, loud, x)]
        if quiet:
            yield (
                f"The reward {loud!r} (deviation {std.mean():.3g} within a group) dominates the "
                f"advantage, which all but ignores {' and '.join(quiet)}. Rescale the rewards, or "
                "use mo-grpo with equal weights, which standardises each."
            )


def _skipped(run: Logs) -> Iterator[str]:
    if count := run.known("skipped_updates").sum():
        first = run.metrics["step"][np.argmax(run.metrics["skipped_updates"] > 0)]
        yield (
            f"{count:,.0f} update(s) were skipped for a non-finite gradient, the first in step "
            f"{first:.0f}. Check the loss and the rewards, or lower lr."
        )


def _share_out_rows(run: Logs) -> bool:
    """Whether rewards seem to pass over each other's rows: each misses only whole groups."""
    means = [run.known(f"objective/{name}/mean") for name in reward_names(run)]
    in_part = run.known("missing_rewards") % run.settings.get("group", 1)
    each_step_has_one = np.isfinite(run.metrics.get("reward", np.nan)).all()
    return bool(means and all(map(len, means)) and each_step_has_one and not in_part.any())


def _missing(run: Logs) -> Iterator[str]:
    if (count := run.known("missing_rewards").sum()) and not _share_out_rows(run):
        yield (
            f"{count:,.0f} reward(s) were missing (None, NaN or a missing gold answer) and "
            "gave no signal. Unless a reward is meant to pass over some rows, check it and the "
            "data's answers."
        )


def reward_names(run: Logs) -> list[str]:
    """The rewards that have metrics of their own, which they do when there are several."""
    return [found[1] for x in run.metrics if (found := re.fullmatch("objective/(.+)/tied", x))]


def _found(run: Logs, *of_sampling: Callable[[Logs], Iterator[str]]) -> list[str]:
    checks = (_skipped, _missing, *(() if run.settings.get("offline") else of_sampling))
    return [warning for check in checks for warning in check(run)]


def warnings(run: Logs) -> list[str]:
    """A few sentences on each thing that looks wrong: what was seen, and what to try."""
    return _found(run, _tied, _truncated, _collapsed, _dominated)


def to_act_on(run: Logs) -> list[str]:
    """The warnings that a run prints as it ends. The others are only on its page.

    Ties and a low entropy are how a run that has learnt its task looks. A built-in task's length
    limit and unequal rewards are part of what it is there to show.
    """
    reward = run.known("reward")
    has_learnt = reward.size and run.recent("reward").mean() > reward[:5].mean()
    checks = [] if has_learnt else [_tied]
    if run.settings.get("task") in _DEVICE_TASKS or run.settings.get("rewards") == ["right_sum"]:
        return _found(run, *checks)
    return _found(run, *checks, _truncated, *([] if has_learnt else [_collapsed]), _dominated)
