"""What a run says while it works, on standard error."""

import contextlib
import datetime
import time
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from rich.console import Console


class Progress:
    """Messages, a line for each step, and a clock that stands still during compilation."""

    def __init__(self, show: bool = True) -> None:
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
        if skipping := [line for line in lines if line["skipped_updates"]]:
            count = sum(line["skipped_updates"] for line in skipping)
            self.say(
                f"Warning: skipped {count} update(s) with a non-finite gradient, the first in "
                f"step {skipping[0]['step']}. Check the loss and the rewards, or lower lr."
            )
        if any(line["missing_rewards"] for line in lines):
            self.once("Note: some rewards are missing (None, NaN or an unreadable gold answer).")
        if all(line["tied_groups"] == 1 for line in lines):
            self.once(
                "Note: every group's rewards were tied, which gives a group method no signal."
            )
        self._line(lines[-1], total)

    def lanes(self, metrics: Mapping[str, np.ndarray], step: int, total: int) -> None:
        """Show the mean over lanes of the last of these steps, and their combined speed."""
        line = {name: metrics[name][:, -1].mean() for name in ("reward", "length", "step_seconds")}
        speed = metrics["tokens_per_second"][:, -1].sum()
        self._line(line | {"step": step, "tokens_per_second": speed}, total)

    def _line(self, line: Mapping[str, Any], total: int) -> None:
        self._step_seconds = [*self._step_seconds[-4:], line["step_seconds"]]
        pace = sum(self._step_seconds) / len(self._step_seconds)
        left = datetime.timedelta(seconds=round(pace * (total - line["step"])))
        self.say(
            f"step {line['step']:>{len(str(total))}}/{total}  reward {line['reward']:.3f}  "
            f"length {line['length']:.1f}  {line['tokens_per_second']:,.0f} tokens/s  {left} left"
        )

    def held_out(self, result: Mapping[str, Any]) -> None:
        """Show a held-out score and its examples, whose text is quoted and so stays inert."""
        when = f"after {result['step']} steps" if result["step"] else "before training"
        score = (
            f"accuracy {when}: {result['accuracy']:.1%}"
            if "accuracy" in result
            else f"reward {when}: {result['reward']:.3f}"
        )
        self.say(f"Held-out {score} ({result['problems']} problems, greedy)")
        for example in result["examples"]:
            prompt, completion = (_quoted(example[part]) for part in ("prompt", "completion"))
            self.say(f"  {prompt} -> {completion}  reward {sum(example['rewards'].values()):g}")


def _quoted(text: Any, limit: int = 100) -> str:
    shown = text if isinstance(text, str) else text[-1]["content"]
    return repr(shown if len(shown) <= limit else shown[:limit] + "...")
