"""A run's logged responses: each line of `samples.jsonl`, with its tokens."""

import concurrent.futures
import functools
import math
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from jaxrl_llm.errors import InputError, require
from jaxrl_llm.report import logs
from jaxrl_llm.report.logs import Line
from jaxrl_llm.storage import token_files
from jaxrl_llm.storage.paths import BucketPath, Place, at

if TYPE_CHECKING:  # it is slow to import, and a run does not need it
    import pandas as pd

_SCORES = {"rewards": "reward", "monitors": "monitor", "inputs": "input"}
_BY_TOKEN = {
    "ids": np.int32,
    "pieces": object,
    "trained": np.bool_,
    "logp": np.float32,
    "entropy": np.float32,
    "advantage": np.float32,
}
_OWN = ("step", "response", "prompt", "completion", "finished", "given")
_DOWNLOADS = 16  # at once, from a bucket
ReadStep = Callable[[int], token_files.StepFile | None]


class LoggedResponse(NamedTuple):
    """A line of `samples.jsonl`, or a held-out example."""

    line: Line
    tokens: dict[str, Any] | None = None  # each of `_BY_TOKEN`, if the run kept them

    @property
    def is_given(self) -> bool:
        return self.line.get("given") is True

    def scores(self) -> dict[str, float]:
        """The sum of its rewards, and then `reward/NAME`, `monitor/NAME` and `input/NAME`."""
        found = {
            f"{prefix}/{name}": float(x) if isinstance(x, int | float) else math.nan
            for key, prefix in _SCORES.items()
            if isinstance(self.line.get(key), dict)
            for name, x in self.line[key].items()
        }
        known = [x for name, x in found.items() if name.startswith("reward/") and not math.isnan(x)]
        return {"reward": sum(known) if known else math.nan} | found


def by_step(lines: Iterable[Line]) -> dict[int, list[Line]]:
    steps: dict[int, list[Line]] = {}
    for line in lines:
        steps.setdefault(line["step"], []).append(line)
    return dict(sorted(steps.items()))


def with_tokens(lines: list[Line], read: ReadStep, lag: int) -> list[LoggedResponse]:
    """One step's responses. Their advantages were computed up to `lag` steps later."""
    step = lines[0]["step"]
    if (own := read(step)) is None or len(own.tokens) < len(lines):
        return [LoggedResponse(line) for line in lines]
    advantages = own.advantages.get(step)
    for later in range(step + lag, step, -1):
        if advantages is None and (file := read(later)):
            advantages = file.advantages.get(step)
    unknown = [np.full(len(x["ids"]), np.nan, np.float32) for x in own.tokens]
    # A run that is still going may have written only some of the step's lines.
    each = zip(lines, own.tokens, advantages or unknown, strict=False)
    return [
        LoggedResponse(line, tokens | {"advantage": advantage}) for line, tokens, advantage in each
    ]


def _row(number: int, response: LoggedResponse) -> dict[str, Any]:
    line = response.line
    row = {name: line.get(name) for name in _OWN} | {"response": number, "given": response.is_given}
    row |= response.scores()
    tokens = response.tokens or {}
    row |= {name: np.array(tokens.get(name, ()), dtype) for name, dtype in _BY_TOKEN.items()}
    known = {*_OWN, *_SCORES} - {"response"}
    extra = {name.removeprefix("extra/"): x for name, x in line.items() if name not in known}
    return row | {f"extra/{name}": x for name, x in extra.items()}


def _row_for_each_token(table: "pd.DataFrame") -> "pd.DataFrame":
    import pandas as pd

    lengths = table["ids"].map(len).to_numpy()
    shared = table.drop(columns=[*_BY_TOKEN]).select_dtypes(["number", "bool"])
    tokens = shared.loc[shared.index.repeat(lengths)].reset_index(drop=True)
    tokens.insert(2, "position", np.concatenate([np.arange(length) for length in lengths]))
    for name, dtype in _BY_TOKEN.items():
        tokens[name] = pd.Series(np.concatenate(table[name].tolist()), dtype=dtype)
    return tokens.rename(columns={"ids": "id", "pieces": "piece"})


def samples(run_folder: Place, step: int | None = None, by_token: bool = False) -> "pd.DataFrame":
    """Load the responses that a run logged, which are the first group of each step.

    ```python
    from jaxrl_llm import report

    last = report.samples("runs/grpo", step=-1)
    best = last.loc[last.reward.idxmax()]
    print(best.pieces[best.entropy > 2])  # where the best response could have gone another way
    ```

    Log-probs and entropies are the sampler's, or for a given response the policy's at that step.
    With a `lag`, the last steps have no advantages yet.

    Args:
        run_folder: The `out` of a run on a text task, which need not have finished. It may be in a
            bucket.
        step: The step to load, or -1 for the last. By default, all of them.
        by_token: Whether to return a row for each token. It has its `position`, `id`, `piece`,
            `trained`, `logp`, `entropy` and `advantage`, and all its response's numbers.

    Returns:
        A pandas table with a row for each response. Its columns are `step`, `response` (its place
            in the group), `prompt`, `completion`, `finished`, `given` (whether the policy did not
            sample it), `reward` (the sum), `reward/NAME`, `monitor/NAME`, `input/NAME` for what
            `collect` attached, and `extra/NAME` for what a reward logged. Six more hold a NumPy
            array with a value for each token: `ids`, `pieces` (its text), `trained` (false for
            context, such as a tool's output), `logp`, `entropy` and `advantage`. What is not known
            is NaN, and the arrays are empty for a step that an earlier release ran.

    Raises:
        InputError: If the folder holds no run, or no samples of that step.
    """
    import pandas as pd

    path = at(run_folder)
    require(
        step is None or isinstance(step, int | np.integer),
        f"step must be a whole number or None, not {step!r}.",
    )

    def choose(steps: list[int]) -> list[int]:
        require(
            steps,
            f"{run_folder} has logged no samples. A run logs them from its first step, unless its "
            "task is a device task or its method is offline.",
        )
        require(
            step is None or step == -1 or step in steps,
            f"{run_folder} has no samples of step {step}. "
            f"Give a step from {steps[0]} to {steps[-1]}, or -1 for the last.",
        )
        return steps if step is None else [steps[-1] if step == -1 else step]

    try:
        lag = logs.settings_of(run_folder).get("lag") or 0
        groups = by_step(logs.read_log(path / "samples.jsonl", choose)).values()
        read = functools.cache(functools.partial(token_files.read, path))
        threads = _DOWNLOADS if isinstance(path, BucketPath) else 1
        with concurrent.futures.ThreadPoolExecutor(threads) as pool:
            found = [*pool.map(lambda lines: with_tokens(lines, read, lag), groups)]
    except OSError as error:
        raise InputError(f"Cannot read {run_folder}: {error}. Check its files.") from None
    table = pd.DataFrame([_row(i, x) for group in found for i, x in enumerate(group)], dtype=object)
    for name in table:
        # pandas' own type for text refuses a lone surrogate, which JSON allows.
        if not any(isinstance(x, str) for x in table[name]):
            table[name] = table[name].infer_objects()
    return _row_for_each_token(table) if by_token else table
