"""An evaluation's result, and the folder that holds it."""

import contextlib
import dataclasses
import json
import shutil
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from jaxrl_llm import hosts
from jaxrl_llm.errors import InputError, Outage, require
from jaxrl_llm.evaluation.scores import Row, Score
from jaxrl_llm.storage.formats import (
    FORMAT_VERSION,
    as_recorded_today,
    read_lines,
    replace_file,
    require_known,
    whole_lines,
    writing,
)
from jaxrl_llm.storage.outputs import Output, held, remembering_judges
from jaxrl_llm.storage.paths import AnyPath, Place, at


def lines(rows: Sequence[Row]) -> str:
    return "".join(json.dumps(row, default=str) + "\n" for row in rows)


def write(path: Path, content: Any) -> None:
    """Write JSON or JSON Lines, so that a crash leaves the old file or the new."""
    if path.suffix == ".jsonl":
        return replace_file(path, lines(content))
    replace_file(path, json.dumps(content, indent=2, default=str) + "\n")


@dataclasses.dataclass(frozen=True)
class Evaluation:
    """The result of `evaluate` or `evaluate_completions`. Print it to see a table of the scores.

    Which scores there are depends on what was evaluated. The reward is binary if no completion has
    more than one, and it is always 0 or 1. A completion that got no reward counts as 0, or as the
    lowest reward if that is less.

    | Score | Meaning |
    |-|-|
    | `avg@8` | The mean reward of 8 samples for each problem |
    | `pass@8` | With a binary reward, the chance that at least one of 8 samples is right |
    | `majority@8` | With a binary reward and gold answers, the accuracy of a vote of 8 samples |
    | `greedy` | The mean reward of the greedy responses |
    | `objective/NAME` | The mean of one reward, if there are several. The scores above sum them |
    | `win_rate` | How often the judge prefers a response to the baseline's |
    | `length_controlled_win_rate` | The win rate, estimated for replies of equal length |
    | `monitor/NAME` | The mean of one of the task's monitors |
    | `source/NAME/SCORE` | One of the first four, or `win_rate`, on one of several sources |

    Attributes:
        scores: The scores by name, in the order of the table above. Each has a `mean` over the
            problems, its 95% confidence `interval`, and `by_problem`, a dict from each problem's id
            to its value. The first score is the main one.
        accuracy: The mean of the main score if the reward is binary, and otherwise None.
        problems: The number of problems that the main score is a mean over.
        notes: Sentences that say what was left out or cut short.
        settings: A record of the model, the data, the sampling settings and the rewards.
        rows: One dict for each completion, with its problem's columns, its text under `completion`,
            each reward under `rewards` and their sum under `reward`. It is empty after `load`,
            which leaves the rows in their files.
    """

    scores: dict[str, Score]
    accuracy: float | None
    problems: int
    notes: list[str]
    settings: dict[str, Any]
    rows: Sequence[Row] = dataclasses.field(default=(), repr=False)

    @property
    def interval(self) -> tuple[float, float] | None:
        """The main score's 95% confidence interval as `(low, high)`, or None if it has none."""
        return next((score.interval for score in self.scores.values()), None)

    def __str__(self) -> str:
        title = f"Problems: {self.problems}." + " Scores, with 95% intervals:" * bool(self.scores)
        table, width = [title], max(map(len, self.scores), default=0)
        for name, score in self.scores.items():
            form = "{:.1%}" if self.accuracy is not None or "win_rate" in name else "{:.4g}"
            ends = " to ".join(map(form.format, score.interval or ())) or "needs two problems"
            table.append(f"  {name:{width}}  {form.format(score.mean):>7}  ({ends})")
        return "\n".join([*table, *(f"Note: {note}" for note in self.notes)])

    @classmethod
    def load(cls, folder: Place) -> "Evaluation":
        """Read a finished evaluation from its folder.

        Args:
            folder: The `out` of the evaluation, or the `eval.json` in it. It may be in a bucket.

        Returns:
            The evaluation with its scores, notes and settings, but with no `rows`.

        Raises:
            InputError: If no finished evaluation is there.
        """
        path = at(folder)
        path = path if path.is_file() else path / "eval.json"
        try:
            saved = json.loads(path.read_bytes(), object_hook=as_recorded_today)
            require_known(saved["format_version"], path)
            scores = {
                name: Score(x["mean"], x["interval"] and (*x["interval"],), values)
                for name, x in saved["scores"].items()
                if (values := saved["by_problem"][name])
            }
            return cls(scores, *(saved[x] for x in ("accuracy", "problems", "notes", "settings")))
        except InputError:
            raise
        except (OSError, ValueError, KeyError, TypeError, AttributeError):
            raise InputError(f"{path} is not a result of eval. Give the --out of one.") from None


def _sampling(folder: AnyPath) -> dict[str, Any]:
    """The settings in an evaluation's sampling.json, which another program's file would lack."""
    try:
        found = as_recorded_today(dict(json.loads((folder / "sampling.json").read_bytes())))
    except InputError:
        raise
    except (ValueError, TypeError):
        found = {}
    require(
        "starting_policy" in found,
        f"{folder}/sampling.json is damaged, or is not an evaluation's. Choose another out.",
    )
    return found


def require_free(out: Place) -> None:
    """Refuse a folder that is not new, empty or an unfinished evaluation's."""
    folder = at(out)
    require(not folder.is_file(), f"{out} is a file. Choose a folder for out.")
    files = [file.name for file in folder.glob("[!.]*")]
    require("eval.json" not in files, f"{out} holds an evaluation already. Choose another out.")
    require(
        not files or "sampling.json" in files,
        f"{out} holds other files. Choose an empty or new folder for out.",
    )
    if files:
        _sampling(folder)


@contextlib.contextmanager
def claim(out: Place | None) -> Iterator[Output | None]:
    """Hold `out`, if there is one, against other evaluations. Only the first host gets it."""
    with contextlib.ExitStack() as stack:
        output = None
        with hosts.together():
            if out is not None and hosts.is_first():
                require_free(out)
                output = stack.enter_context(held(out, "evaluation"))
                require_free(out)  # the one that it waited for may have finished
                output.fetch("sampling.json", "completions.jsonl")
        with remembering_judges(output):
            yield output


def unfinished(out: Place | None) -> dict[str, Any]:
    """The settings with which an unfinished evaluation in `out` has made completions, if any."""
    if out is None or not any(whole_lines(at(out) / "completions.jsonl")):
        return {}
    require_free(out)
    return _sampling(at(out))


def earlier_rows(output: Output, sampling: Mapping[str, Any]) -> list[dict[str, Any]]:
    """The completions that an unfinished evaluation made, if it sampled in the same way."""
    folder, name = output.local, output.path
    rows, now = read_lines(folder / "completions.jsonl"), json.loads(json.dumps(sampling))
    if rows:
        before = unfinished(name)
        changed = [f"{k} was {before.get(k)!r}" for k, x in now.items() if before.get(k) != x]
        require(
            not changed,
            f"{name} holds completions made with other settings: {'; '.join(changed)}. "
            "Repeat those settings, or choose another out.",
        )
    write(folder / "sampling.json", now)
    output.upload()
    return rows


def add_completions(output: Output, rows: Sequence[Row]) -> None:
    output.require_writable()
    with writing(output.path), (output.local / "completions.jsonl").open("a") as file:
        file.write(lines(rows))
    output.upload_if_due()


def store_completions(output: Output) -> None:
    """Upload the completions so far. If their bucket stays down, keep them on this machine."""
    try:
        output.upload()
    except Outage as error:
        copy = tempfile.mkdtemp(prefix="jaxrl_llm-evaluation-")
        shutil.copytree(output.local, copy, dirs_exist_ok=True)
        raise Outage(
            f"{error} Some completions may be missing there. All of them are in {copy} on this "
            "machine, which would resume if given as out."
        ) from None


def save(evaluation: Evaluation, output: Output) -> None:
    """Write eval.json last, since it marks the evaluation as finished."""
    output.upload()
    scores = evaluation.scores.items()
    summary = {
        "format_version": FORMAT_VERSION,
        "metric": next(iter(evaluation.scores), None),
        "accuracy": evaluation.accuracy,
        "interval": evaluation.interval,
        "problems": evaluation.problems,
        "scores": {name: {"mean": x.mean, "interval": x.interval} for name, x in scores},
        "notes": evaluation.notes,
        "settings": evaluation.settings,
        "by_problem": {name: x.by_problem for name, x in scores},
    }
    write(output.local / "eval.json", summary)
    output.upload()
