"""`evaluate_completions`: score completions that were made elsewhere."""

from collections.abc import Sequence
from typing import Any

from jaxrl_llm.data import rubrics
from jaxrl_llm.data.known_columns import columns_of
from jaxrl_llm.errors import require
from jaxrl_llm.evaluation import problems, responses, results, scores, scoring
from jaxrl_llm.evaluation.results import Evaluation
from jaxrl_llm.evaluation.scores import Row
from jaxrl_llm.rewards import Judge, calling, maths
from jaxrl_llm.rewards.grading import Grader
from jaxrl_llm.storage.paths import Place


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
    scoring.check(samples)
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
    outputs, notes = (
        scoring.baseline_of(baseline, judge, rows),
        calling.rewritten_notes(rewards, rows),
    )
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
        return scoring.score(
            named, grader, outputs, judge, settings, notes, output, progress, made_elsewhere=True
        )
