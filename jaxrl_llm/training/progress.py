"""What a run says while it works, on standard error."""

import contextlib
import datetime
import time
from collections.abc import Iterator, Mapping
from typing import Any

import jax
import numpy as np
from rich.console import Console

from jaxrl_llm.training import hosts
from jaxrl_llm.training.pairs import FITS


class Progress:
    """Messages, a line for each step, and a clock that stands still during compilation."""

    def __init__(self, show: bool = True) -> None:
        show = show and hosts.is_first()
        self._console = Console(
            stderr=True, quiet=not show, markup=False, highlight=False, emoji=False, soft_wrap=True
        )
        self.compile_seconds = 0.0
        self._said: set[str] = set()
        self._step_seconds: list[float] = []

    def say(self, message: str) -> None:
        self._console.print(message)

    def once(self, message: str) -> None:
        if message not in self._said:
            self._said.add(message)
            self.say(message)

    def clock(self) -> float:
        return time.perf_counter() - self.compile_seconds

    @contextlib.contextmanager
    def compiling(self, name: str) -> Iterator[None]:
        if not name.startswith("_"):
            self.say(f"Compiling {name} ...")
        start = time.perf_counter()
        yield
        self.compile_seconds += time.perf_counter() - start

    def steps(self, lines: list[dict[str, Any]], total: int) -> None:
        """Show the last of these steps' metrics, and any updates that they skipped."""
        skipped = [x["skipped_updates"] + x.get("critic/skipped_updates", 0) for x in lines]
        if count := sum(skipped):
            first = lines[np.flatnonzero(skipped)[0]]["step"]
            self.say(
                f"Warning: skipped {count} update(s) with a non-finite gradient, the first in "
                f"step {first}. Check the loss and the rewards, or lower lr."
            )
        if any(line["missing_rewards"] for line in lines):
            self.once("Note: some rewards are missing (None, NaN or an unreadable gold answer).")
        if all(line.get("pairs") == 0 for line in lines):
            self.once("Note: no group gave a pair, since its rewards tied or no trace was closed.")
        elif all(line.get("tied_groups") == 1 for line in lines):
            self.once(
                "Note: every group's rewards were tied, which gives a group method no signal."
            )
        self._line(lines[-1], total)

    def lanes(self, metrics: Mapping[str, np.ndarray], step: int, total: int) -> None:
        """Show the mean over lanes of the last of these steps, and their combined speed."""
        line = {name: values[:, -1].mean() for name, values in metrics.items()}
        speed = metrics["tokens_per_second"][:, -1].sum()
        self._line(line | {"step": step, "tokens_per_second": speed}, total)

    def _line(self, line: Mapping[str, Any], total: int) -> None:
        self._step_seconds = [*self._step_seconds[-4:], line["step_seconds"]]
        pace = sum(self._step_seconds) / len(self._step_seconds)
        left = datetime.timedelta(seconds=round(pace * (total - line["step"])))
        fit = [name for name in FITS if name in line]
        shown = "  ".join(
            f"{name} {line[name]:.3f}" for name in (["loss", *fit] if fit else ["reward"])
        )
        self.say(
            f"step {line['step']:>{len(str(total))}}/{total}  {shown}  "
            f"length {line['length']:.1f}  {line['tokens_per_second']:,.0f} tokens/s  {left} left"
        )

    def held_out(self, result: Mapping[str, Any]) -> None:
        """Show a held-out score and its examples, whose text is quoted and so stays inert."""
        when = f"after {result['step']} steps" if result["step"] else "before training"
        if fit := next((name for name in FITS if name in result), None):
            self.say(f"Held-out {fit} {when}: {result[fit]:.3f} ({result['problems']} rows)")
            return
        name, style = ("accuracy", ".1%") if "accuracy" in result else ("reward", ".3f")
        ends = " to ".join(f"{x:{style}}" for x in result["interval"] or ())
        about = f"{result['problems']} problems, greedy" + f", 95% interval {ends}" * bool(ends)
        self.say(f"Held-out {name} {when}: {result[name]:{style}} ({about})")
        if others := [f"{x} {result[x]:{style}}" for x in result["intervals"] if x != "greedy"]:
            self.say(f"  {', '.join(others)}")
        for example in result["examples"]:
            prompt, completion = (_quoted(example[part]) for part in ("prompt", "completion"))
            self.say(f"  {prompt} -> {completion}  reward {sum(example['rewards'].values()):g}")


class Stopwatch:
    """Splits a step's time into named parts."""

    def __init__(self, progress: Progress) -> None:
        self._clock, self._start = progress.clock, progress.clock()
        self.seconds: dict[str, float] = {}

    def lap(self, name: str, awaited: Any = None) -> None:
        jax.block_until_ready(awaited)
        taken = self._clock() - self._start - sum(self.seconds.values())
        self.seconds[name] = self.seconds.get(name, 0) + taken


def _quoted(text: Any, limit: int = 100) -> str:
    shown = text if isinstance(text, str) else text[-1]["content"]
    return repr(shown if len(shown) <= limit else shown[:limit] + "...")
