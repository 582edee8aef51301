"""`evaluate`: score a model's responses, or completions made elsewhere."""

import collections
import dataclasses
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jaxrl_llm import __version__, hosts
from jaxrl_llm.episodes.data import EpisodeData, encoded
from jaxrl_llm.errors import InputError, require, restated
from jaxrl_llm.evaluation import problems, responses, results, scores, wins
from jaxrl_llm.evaluation.answering import Answering
from jaxrl_llm.evaluation.results import Evaluation
from jaxrl_llm.evaluation.scores import Row
from jaxrl_llm.notes import say
from jaxrl_llm.policies import LanguageModel, generation
from jaxrl_llm.policies.generation import Keyed
from jaxrl_llm.rewards import Judge, calling, maths
from jaxrl_llm.rewards.grading import Grader
from jaxrl_llm.storage.formats import (
    CODE_SETTINGS,
    checkpoint_step,
    read_settings,
    run_folder,
    saved_steps,
)
from jaxrl_llm.storage.outputs import Output
from jaxrl_llm.storage.paths import Place
from jaxrl_llm.tasks import limits, rubrics
from jaxrl_llm.tasks.encoded import Encoded
from jaxrl_llm.tasks.text import TextTask, columns_of, for_held_out

_GRADED_AT_ONCE = 256


def ungraded(completions: Sequence[Any]) -> list[None]:
    """Stands in for the reward of a task that is only answered."""
    return [None] * len(completions)


def check(samples: int, batch: int = 1, seed: int = 0) -> None:
    """Refuse sizes that cannot be used."""
    for name, value, low in (("samples", samples, 0), ("batch", batch, 1), ("seed", seed, 0)):
        whole = isinstance(value, int | np.integer) and low <= value < 2**32
        require(whole, f"{name} must be a whole number from {low} and below 2**32, not {value!r}.")


def _counter(verb: str, total: int, shown: bool) -> Callable[[int], None]:
    """A function that reports progress, at most every five seconds."""
    last = [time.monotonic()]

    def done(count: int) -> None:
        if shown and time.monotonic() > last[0] + 5:
            last[0] = time.monotonic()
            say(f"{verb} {count:,} of {total:,} completions")

    return done


def _baseline(source: Place | None, judge: Judge | None, rows: Sequence[Row]) -> dict[str, str]:
    require(bool(source) == bool(judge), "A win rate needs both a baseline and a judge.")
    return wins.baseline_outputs(source, rows) if source else {}


def _generate(
    data: Encoded, grader: Grader, settings: dict[str, Any], output: Output | None, progress: bool
) -> list[dict[str, Any]]:
    """Generate the greedy responses and then the samples, as one row for each response.

    Each batch is saved to `output` as it finishes, and a resumed evaluation skips the saved ones.
    """
    policy, samples = data.policy, settings["samples"]
    engine, keyed = generation.engine_for(policy), Keyed.by(jax.random.key(settings["seed"]))
    shards = engine.shards
    size = settings["batch"] * shards
    plan = generation.requests(policy, data.size, None, size, shards)
    if samples:
        plan += generation.requests(policy, data.size, samples, size, shards)
    ends = np.cumsum([0] + [request.real_prompts * request.real_group for request in plan])
    with hosts.together():
        rows = results.earlier_rows(output, settings) if output else []
    rows = hosts.first(rows)
    first = int(np.searchsorted(ends, len(rows), "right")) - 1
    rows, done = rows[: ends[first]], _counter("Generated", int(ends[-1]), progress)
    with hosts.together():
        if output:
            results.write(output.local / "completions.jsonl", rows)

    answering = Answering(engine, grader, data, keyed, settings.get("answers_only", False))
    try:
        for number in range(first, len(plan)):
            (new,) = answering.answer("the sampler", plan, number)
            with hosts.together():
                if output:
                    results.add_completions(output, new)
            rows += new
            done(len(rows))
    except (InputError, KeyboardInterrupt):
        if output:
            results.store_completions(output)
        raise
    with hosts.together():
        if output:
            results.store_completions(output)
    return rows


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


def _score(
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
    done = _counter("Graded", len(rows), progress)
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
                main = wins.judged(main, baseline, judge, _counter("Judged", len(main), progress))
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


def _training(model: str) -> dict[str, Any]:
    """The settings of the run that `model` names, with the step of that checkpoint as `steps`."""
    run = run_folder(model)
    if (step := checkpoint_step(model)) is None:
        step = max(saved_steps(run / "checkpoints"), default=0)
    return {k: x for k, x in read_settings(run).items() if k not in CODE_SETTINGS} | {"steps": step}


def evaluate(
    policy: LanguageModel,
    task: TextTask,
    *,
    samples: int = 0,
    seed: int = 0,
    batch: int = 32,
    answers_only: bool = False,
    baseline: Place | None = None,
    judge: Judge | None = None,
    out: Place | None = None,
    progress: bool = True,
) -> Evaluation:
    """Generate responses to a task's problems, grade them, and report scores with 95% intervals.

    ```python
    from jaxrl_llm import evaluate, policies, tasks

    policy = policies.language_model("runs/first", max_new_tokens=16)
    result = evaluate(policy, tasks.arithmetic(), samples=8)
    print(result)
    print(result.scores["pass@8"].mean)
    ```

    With several hosts, every host must make this call.

    Args:
        policy: The model to evaluate, from `policies.language_model`. Its own length limits,
            temperature, `top_k` and `top_p` apply. If it was loaded onto a mesh, it samples there.
        task: The problems and their rewards. The task's held-out rows are used if it has any, and
            otherwise all of its rows.
        samples: How many responses to sample for each problem, in addition to one greedy response.
            With 0, only the greedy response is scored.
        seed: Fixes the random draws of those samples.
        batch: How many of the longest responses one device has memory for. Lower it to save memory.
        answers_only: Whether rewards get each response without its reasoning trace, as they do in
            training under a method that ranks pairs of responses, such as BVPO.
        baseline: Another model's responses to the same prompts, to measure a win rate against. Give
            a file of prompts and outputs, or the folder of an earlier evaluation. It needs `judge`.
            With None, there is no win rate.
        judge: The `rewards.Judge` that compares each response with the baseline's, in both orders.
            It needs `baseline`.
        out: A new or empty folder for the scores and the graded responses, which may be in a
            bucket. If it holds this evaluation unfinished, that resumes. With None, nothing is
            saved.
        progress: Whether to print progress to standard error.

    Returns:
        An `Evaluation` with the scores and the graded responses. Print it to see a table.

    Raises:
        InputError: If a setting or a reward cannot be used, or if `out` holds a finished evaluation
            or other files.
    """
    check(samples, batch, seed)
    require(isinstance(task, TextTask), f"task must be a TextTask, not a {type(task).__name__}.")
    task, asked = for_held_out(task), task.held_out or task.rows
    with hosts.together():
        stored = results.unfinished(out)
    policy = limits.fitted(policy, task, stored=hosts.first(stored))
    data, outputs = encoded(task, asked, policy), _baseline(baseline, judge, asked)
    notes = [*task.notes, *data.notes]
    # Episodes are saved with their grades, and other responses without.
    grading = ("monitors",) if task.has_episodes else ("rewards", "reward_settings", "monitors")
    described = {k: x for k, x in task.describe().items() if k not in grading}
    sampled = policy.describe() | described | {"samples": samples, "seed": seed, "batch": batch}
    if answers_only and data.has_traces:
        sampled["answers_only"] = True
    settings = sampled | {"dropped": data.dropped, "baseline": baseline and str(baseline)}
    hosts.require_same({name: x for name, x in sampled.items() if name != "model"})
    if policy.name and (run_folder(policy.name) / "metrics.jsonl").is_file():
        training = _training(policy.name)
        settings = settings | {"training": training, "training_seed": training["seed"]}
    grader = Grader(task.rewards, task.monitors)
    with results.claim(out) as output:
        grader.load(generation.mesh_holding(policy))
        rows = _generate(data, grader, sampled, output, progress)
        if isinstance(data, EpisodeData):
            notes += data.resources.warnings.values()
        try:
            return _score(rows, grader, outputs, judge, settings, notes, output, progress)
        except InputError as error:
            kept = f" The completions are kept in {out}, and the same out will reuse them."
            raise restated(error, f"{error}{kept * bool(out)}") from error


def _identified(rows: Sequence[Row], samples: int) -> list[dict[str, Any]]:
    """The rows, each with its problem's id."""
    result = []
    for i, (row, id) in enumerate(zip(rows, problems.of_completions(rows, samples), strict=True)):
        require(
            isinstance(row.get("completion"), str), f"Row {i + 1} needs text as its completion."
        )
        own = {"problem_id": id, "greedy": row.get("greedy") is True}
        result.append(responses.set_aside(row, responses.GRADES) | own)
    sizes = {
        len(own)
        for own in scores.grouped([x for x in result if not x["greedy"]], "greedy").values()
    }
    require(
        not samples or sizes == {samples},
        f"samples is {samples}, but the problems have {sorted(sizes)} rows. Without a prompt or an "
        "id, a problem's rows must follow one another with the same answer.",
    )
    return result


def evaluate_completions(
    rows: Sequence[Row],
    rewards: Sequence[calling.RewardFunction] | None = None,
    *,
    samples: int = 0,
    model: str = "model",
    baseline: Place | None = None,
    judge: Judge | None = None,
    out: Place | None = None,
    progress: bool = True,
) -> Evaluation:
    """Grade completions that were generated elsewhere, and report scores with 95% intervals.

    ```python
    from jaxrl_llm import data, evaluate_completions

    print(evaluate_completions(data.load_completions("outputs.jsonl").rows))
    ```

    Rows with the same prompt are different problems if they differ in `answer`, `reference`,
    `rubrics`, `problem_id`, `question_id` or `task_id`.

    Args:
        rows: One dict for each completion, with its text under `completion`. Other entries, such as
            `answer`, are passed to the rewards. Rows that have the same `prompt` and gold are
            samples of one problem. Without a prompt, `problem_id`, `question_id`, `uid` or `id`
            identifies the problem. A row whose `greedy` is True counts as the greedy response and
            not as a sample.
        rewards: A list of reward functions. None means `rewards.math` if the rows have an `answer`,
            and otherwise no reward.
        samples: How many consecutive rows belong to each problem, for rows that have no prompt and
            no id. With 0, each such row is a problem of its own. Any other value must equal the
            number of samples of every problem.
        model: The name to record for the model that wrote the completions.
        baseline: Another model's responses to the same prompts, to measure a win rate against. Give
            a file of prompts and outputs, or the folder of an earlier evaluation. It needs `judge`.
        judge: The `rewards.Judge` that compares each completion with the baseline's, in both
            orders.
        out: A new or empty folder for the scores and the graded rows. With None, nothing is saved.
        progress: Whether to print progress to standard error.

    Returns:
        An `Evaluation`, as `evaluate` returns it.

    Raises:
        InputError: If a row has no text as its completion, or a reward needs a column that the rows
            lack.
    """
    check(samples)
    require(len(rows), "There are no completions to grade.")
    if rewards is None:
        rewards = [maths.math] if "answer" in columns_of(rows) else []
    require(not callable(rewards), "rewards must be a list of functions.")
    given, rows = rows, rubrics.for_rewards(rows, rewards)
    columns, named = columns_of(rows), _identified(rows, samples)
    for function in rewards:
        calling.check_signature(function, columns + calling.source_columns(rows))
    require(
        rewards or any("prompt" in row for row in rows),
        "These completions have no answer to be graded against. Add that column, or a reward.",
    )
    outputs, notes = _baseline(baseline, judge, rows), calling.rewritten_notes(rewards, rows)
    if rows is not given:
        notes.append(rubrics.NOTE)
    unnamed = [
        x for x in rows if not samples and all(x.get(k) is None for k in ("prompt", *problems.IDS))
    ]
    if repeats := len(unnamed) - len({(x["completion"], str(x.get("answer"))) for x in unnamed}):
        notes.append(
            f"With no prompt or id, each row counts as a problem, though {repeats} repeat others. "
            "If they are samples of one, the interval is too narrow: add an id, or give --samples."
        )
    settings = {"model": model, "baseline": baseline and str(baseline)}
    grader = Grader(rewards)
    with results.claim(out) as output:
        grader.load(None)
        return _score(
            named, grader, outputs, judge, settings, notes, output, progress, made_elsewhere=True
        )
