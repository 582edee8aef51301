"""From responses to a saved `Evaluation`, whoever wrote them. This needs no JAX."""

import collections
import dataclasses
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from jaxrl_llm import __version__, hosts
from jaxrl_llm.data.known_columns import columns_of
from jaxrl_llm.errors import require
from jaxrl_llm.evaluation import responses, results, scores, wins
from jaxrl_llm.evaluation.results import Evaluation
from jaxrl_llm.evaluation.scores import Row
from jaxrl_llm.notes import say
from jaxrl_llm.rewards import Judge, calling
from jaxrl_llm.rewards.grading import Grader
from jaxrl_llm.storage.outputs import Output
from jaxrl_llm.storage.paths import Place

_GRADED_AT_ONCE = 256


def ungraded(completions: Sequence[Any]) -> list[None]:
    """Stands in for the reward of a task that is only answered."""
    return [None] * len(completions)


def check(samples: int, batch: int = 1, seed: int = 0) -> None:
    """Refuse sizes that cannot be used."""
    for name, value, low in (("samples", samples, 0), ("batch", batch, 1), ("seed", seed, 0)):
        whole = isinstance(value, int | np.integer) and low <= value < 2**32
        require(whole, f"{name} must be a whole number from {low} and below 2**32, not {value!r}.")


def counter(verb: str, total: int, shown: bool) -> Callable[[int], None]:
    """A function that reports progress, at most every five seconds."""
    last = [time.monotonic()]

    def done(count: int) -> None:
        if shown and time.monotonic() > last[0] + 5:
            last[0] = time.monotonic()
            say(f"{verb} {count:,} of {total:,} completions")

    return done


def baseline_of(source: Place | None, judge: Judge | None, rows: Sequence[Row]) -> dict[str, str]:
    require(bool(source) == bool(judge), "A win rate needs both a baseline and a judge.")
    return wins.baseline_outputs(source, rows) if source else {}


def _notes(
    rows: Sequence[Row], main: Sequence[Row], found: dict[str, scores.Score], no_gold: int
) -> list[str]:
    sizes = collections.Counter(row["problem_id"] for row in main).values()
    counts = {
        "were cut off by max_new_tokens": sum(x.get("finished") is False for x in rows),
        "have no gold answer and are left out": no_gold,
        "got no reward, and count as the worst": any(x["rewards"] for x in rows)
        * (sum(not x["rewards"] for x in rows) - no_gold),
        "got no verdict, and count as losses": sum(x.get("win", 0) is None for x in main),
    }
    notes = [f"{n} of {len(rows)} completions {what}." for what, n in counts.items() if n]
    if min(sizes) < max(sizes):
        notes.append(f"Problems have {min(sizes)} to {max(sizes)} samples, and count equally.")
    return notes + ["Nothing was scored, for want of a gold, a reward or a judge."] * (not found)


def score(
    rows: Sequence[Row],
    grader: Grader,
    baseline: dict[str, str],
    judge: Judge | None,
    settings: dict[str, Any],
    notes: Sequence[str],
    output: Output | None,
    progress: bool,
    made_elsewhere: bool = False,
) -> Evaluation:
    """Grade the rows, have any judge compare them with the baseline, and save the result.

    The main score, the win rates and each reward's own score come from the sampled responses, or
    from the greedy ones if there are no samples.
    """
    rewards = [function for function in grader.rewards if function is not ungraded]
    grader = dataclasses.replace(grader, rewards=rewards)
    done = counter("Graded", len(rows), progress)
    rows = responses.graded(rows, grader, _GRADED_AT_ONCE, done, made_elsewhere)
    rows = [{k: x for k, x in row.items() if k not in ("completion_ids", "_row")} for row in rows]
    gradable = responses.gradable(rows, rewards)
    found, sampled = scores.summarise(gradable), not all(row["greedy"] for row in rows)
    main, rest = ([x for x in rows if x["greedy"] != side] for side in (sampled, not sampled))
    sources = scores.sources_of(rows, [row["problem_id"] for row in rows])
    of_sources = scores.by_source(found, sources, scores.is_binary(rows))
    found |= scores.parts(main, calling.names_of(rewards), ())
    if judge:
        with hosts.together():
            if hosts.is_first():
                main = wins.judged(main, baseline, judge, counter("Judged", len(main), progress))
        main = hosts.first(main)
        found |= wins.win_rates(main, baseline)
        of_sources |= scores.by_source(
            {k: found[k] for k in {"win_rate"} & {*found}}, sources, True
        )
    headline = next(iter(found.values()), None)
    if headline:  # a monitor must not take its place
        found |= scores.parts(main, (), calling.names_of(grader.monitors)) | of_sources
    elif rewards:
        notes = [*notes, "Every reward was None, so none of them applies to these problems."]
    settings |= {"rewards": [*calling.names_of(rewards)], "version": __version__}
    settings["reward_settings"] = [*map(calling.settings_of, rewards)]
    evaluation = Evaluation(
        found,
        headline.mean if headline and scores.is_binary(rows) else None,
        len(headline.by_problem if headline else scores.grouped(main, "problem_id")),
        [*notes, *_notes([*main, *rest], main, found, len(rows) - len(gradable))],
        settings | (judge.settings if judge else {}),
        [*main, *rest],
    )
    files = {"graded.jsonl": main, "greedy.jsonl": rest}
    with hosts.together():
        if output:
            if judge or "answer" not in columns_of(main):
                files |= wins.exports(main, Path(settings["model"]).name or "model")
            for name in filter(files.get, files):
                results.write(output.local / name, files[name])
            results.save(evaluation, output)
    return evaluation
