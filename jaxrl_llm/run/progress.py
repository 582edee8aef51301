"""How a run shows its steps, its held-out scores and its compiling."""

import contextlib
import datetime
import time
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from jaxrl_llm.data import source_names
from jaxrl_llm.notes import Notes
from jaxrl_llm.step.pairs import FITS


class Progress(Notes):
    """A job's notes, a line for each step, and a clock that stands still during compilation."""

    def __init__(self, show: bool = True) -> None:
        super().__init__(show)
        self.compile_seconds = 0.0
        self._step_seconds: list[float] = []

    def clock(self) -> float:
        return time.perf_counter() - self.compile_seconds

    @contextlib.contextmanager
    def compiling(self, name: str) -> Iterator[None]:
        if not name.startswith("_"):
            self.say(f"Compiling {name} ...")
        start = time.perf_counter()
        yield
        self.compile_seconds += time.perf_counter() - start

    def steps(
        self, metrics: Mapping[str, np.ndarray], step: int, total: int, with_line: bool
    ) -> None:
        """Show the last of these steps, `step`, and anything wrong in them.

        For a sweep this is the mean over the lanes, and their combined speed.
        """
        skipped = metrics["skipped_updates"] + metrics.get("critic/skipped_updates", 0)
        if skipped.ndim == 1 and skipped.any():  # a sweep marks such lanes as diverged
            first = step - len(skipped) + 1 + np.flatnonzero(skipped)[0]
            self.say(
                f"Warning: skipped {skipped.sum()} update(s) with a non-finite gradient, the first "
                f"in step {first}. Check the loss and the rewards, or lower lr."
                + " An empty place has a reward of NaN, so use jnp.nanmean."
                * ("responses" in metrics)
            )
        # One of several rewards may be meant to pass over some rows. The report looks into that.
        has_several = any(name.startswith("objective/") for name in metrics)
        if metrics["missing_rewards"].any() and not has_several:
            self.once("Note: some rewards are missing (None or NaN).")
        if np.all(metrics.get("pairs") == 0):
            self.once("Note: no group gave a pair, since its rewards tied or no trace was closed.")
        if not with_line:
            return
        line = {name: values[..., -1].mean() for name, values in metrics.items()}
        speed = metrics["tokens_per_second"][..., -1].sum()
        self._line(line | {"step": step, "tokens_per_second": speed}, total)

    def _line(self, line: Mapping[str, Any], total: int) -> None:
        self._step_seconds = [*self._step_seconds[-4:], line["step_seconds"]]
        pace = sum(self._step_seconds) / len(self._step_seconds)
        left = datetime.timedelta(seconds=round(pace * (total - line["step"])))
        fit = [name for name in FITS if name in line]
        names = ["loss", *fit] if fit else ["reward"]
        if "kl_teacher" in line:  # with no task reward, `reward` only repeats it
            names = (
                ["kl_teacher"] if line["reward"] == -line["kl_teacher"] else [*names, "kl_teacher"]
            )
        shown = "  ".join(f"{name} {line[name]:.3f}" for name in names)
        self.say(
            f"step {line['step']:>{len(str(total))}}/{total}  {shown}  "
            f"length {line['length']:.1f}  {line['tokens_per_second']:,.0f} tokens/s  {left} left"
        )

    def held_out(self, result: Mapping[str, Any], is_accuracy: bool) -> None:
        """Show a held-out score and its examples, whose text is quoted and so stays inert."""
        when = f"after {result['step']} steps" if result["step"] else "before training"
        if fit := next((name for name in FITS if name in result), None):
            self.say(f"Held-out {fit} {when}: {result[fit]:.3f} ({result['problems']} rows)")
            self._sources(result, "reward", ".3f", "rows")
            return
        if "kl_teacher" in result:
            self.say(f"Held-out KL to the teacher {when}: {result['kl_teacher']:.3f} a token")
            self._sources(result, "kl_teacher", ".3f")
            if "greedy" not in result["intervals"]:
                return
        if not result["problems"]:
            self.say(f"Held-out reward {when}: none, since no response got a reward")
            return
        name, style = ("accuracy", ".1%") if is_accuracy else ("reward", ".3f")
        about = f"{result['problems']} problems, greedy{_interval(result['interval'], style)}"
        if ungraded := result.get("ungraded"):
            about += f"; {ungraded} got no reward and count as the worst"
        self.say(f"Held-out {name} {when}: {result['reward']:{style}} ({about})")
        pooled = [x for x in result["intervals"] if not x.startswith(source_names.PREFIX)]
        if others := [f"{x} {result[x]:{style}}" for x in pooled if "@" in x]:
            self.say(f"  {', '.join(others)}")
        self._sources(result, "reward", style)
        for example in result["examples"]:
            known = [x for x in example["rewards"].values() if x is not None and not np.isnan(x)]
            reward = f"{sum(known):g}" if known else "missing"
            self.say(f"  {_exchange(example)}  reward {reward}")

    def held_out_of_lanes(self, results: Sequence[Mapping[str, Any]]) -> None:
        step, scores = results[0]["step"], np.array([x["reward"] for x in results], float)
        when = f"after {step} steps" if step else "before training"
        if (known := scores[np.isfinite(scores)]).size:
            about = f"the mean of {known.size} lane(s), from {known.min():.3f} to {known.max():.3f}"
            self.say(f"Held-out reward {when}: {known.mean():.3f} ({about})")

    def _sources(
        self, result: Mapping[str, Any], score: str, style: str, unit: str = "problems"
    ) -> None:
        """A line for each source's held-out `score`."""
        for key, interval in result.get("intervals", {}).items():
            if key.startswith(source_names.PREFIX) and key.endswith(f"/{score}"):
                size = result.get(key.removesuffix(score) + "problems", 0)
                about = f"{size} {unit}{_interval(interval, style)}"
                self.say(f"  {key.split('/')[1]}: {result[key]:{style}} ({about})")


def _interval(ends: Sequence[float] | None, style: str) -> str:
    return f", 95% interval {ends[0]:{style}} to {ends[1]:{style}}" if ends else ""


def _exchange(example: Mapping[str, Any], most: int = 5) -> str:
    """A prompt and its response on one line, or the last `most` messages of an episode."""
    turns = example["completion"]
    if isinstance(turns, str):
        turns = [{"content": turns}]
    parts = [_quoted(turn["content"]) for turn in turns[-most:]]
    if len(turns) > most:
        parts.insert(0, "...")
    return " -> ".join([_quoted(example["prompt"]), *parts])


def _quoted(text: Any, limit: int = 100) -> str:
    shown = text if isinstance(text, str) else text[-1]["content"]
    return repr(shown if len(shown) <= limit else shown[:limit] + "...")
