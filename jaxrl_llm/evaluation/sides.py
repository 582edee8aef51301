"""Read one side of a comparison: evaluations, run folders or a slice of a sweep."""

import glob
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from types import MappingProxyType
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from jaxrl_llm.errors import require
from jaxrl_llm.evaluation import lane_table
from jaxrl_llm.evaluation.results import Evaluation
from jaxrl_llm.evaluation.runs import Runs, lanes_of
from jaxrl_llm.evaluation.scores import WHOLE
from jaxrl_llm.evaluation.sequential import Rule
from jaxrl_llm.rewards.grading import mean_score
from jaxrl_llm.settings import Generation, Prompting, stored
from jaxrl_llm.storage import lane_names
from jaxrl_llm.storage.formats import FREE_SETTINGS, read_lines, read_settings
from jaxrl_llm.storage.paths import AnyPath, BucketPath, Place, at

Side: TypeAlias = Place | Evaluation | Runs | Sequence[Place | Evaluation | Runs]
_FREE = {"seed", "rule", *FREE_SETTINGS} - {
    "steps"
}  # a finished run's length does bear on its scores
COMPARABLE = (
    *("rewards", "reward_settings", "baseline", "judge"),
    *(x for x in stored(Generation, Prompting) if x not in ("max_prompt_tokens", "dtype")),
)


class Result(NamedTuple):
    """One seed's scores by problem, the most telling first."""

    name: str
    seed: int | None
    scores: dict[str, dict[str, float]]
    settings: dict[str, Any]  # those that should be the same for every seed
    training_seed: int | None = None  # of the run that an evaluation scored
    training: Mapping[str, Any] = MappingProxyType({})  # how its policy was trained, if known
    rule: Rule | None = None  # by which `decide` added its seed

    @property
    def draw(self) -> tuple[str | None, int | None]:
        """What its random numbers follow from: any state that it was forked from, and its seed."""
        return (self.training.get("fork") or {}).get("state"), self.seed


def _training(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Those of a run's settings that bear on what it learns."""
    return {key: x for key, x in settings.items() if key not in _FREE - {"model", "teacher"}}


def _evaluation(evaluation: Evaluation, name: str) -> Result:
    settings = evaluation.settings
    scores = {name: score.by_problem for name, score in evaluation.scores.items()}
    same = {key: settings[key] for key in COMPARABLE if key in settings}
    trained = settings.get("training_seed")
    seed = settings.get("seed") if trained is None else trained
    return Result(name, seed, scores, same, trained, _training(settings.get("training", {})))


def _run(path: AnyPath) -> Result:
    """A run's last held-out scores, then each metric's mean over the last tenth of the steps."""
    settings, lines = read_settings(path), read_lines(path / "metrics.jsonl")
    require(
        lines and len(lines) >= settings.get("stopped_at", settings["steps"]),
        f"The run {path} has done {len(lines)} of its {settings['steps']} steps. Finish it first.",
    )
    held_out = [x for x in read_lines(path / "held_out.jsonl") if x["step"] == lines[-1]["step"]]
    by_problem = held_out[-1].get("by_problem", {}) if held_out else {}
    # A monitor has a held-out score and a metric of one name, which stands for the metric.
    scores = {f"held_out/{k}" if k in lines[-1] else k: x for k, x in by_problem.items()}
    own = len(lines) - settings.get("fork", {}).get("step", 0)  # a fork shares the others
    last = lines[-max(1, round(own / 10)) :]
    diverged = any(line.get("loss", 0) is None or line.get("skipped_updates") for line in lines)
    for name in ("reward", *lines[-1]):
        values = np.array([line.get(name) for line in last], float)
        scores[name] = {WHOLE: values.mean() if diverged else mean_score(values, 0)[()]}
    same = {key: value for key, value in settings.items() if key not in {*_FREE, "fork"}}
    return Result(str(path), settings["seed"], scores, same, training=_training(settings))


def _lanes(runs: Runs) -> list[Result]:
    """The seeds of one setting. A saved lane with held-out problems is read as the run it is."""
    lanes = lanes_of(runs)
    several = {name: x for name, x in lanes.axes.items() if name != "seed" and len(x) > 1}
    example = {k: x for k, x in lanes.rows[0].place.items() if k in several}
    require(
        len(lanes.by_setting) == 1,
        f"This sweep has several settings, {several}. Choose one value of each, as in "
        f"FOLDER:{lane_names.name_of(example)} or with Runs.sel.",
    )
    names = [name for name in ("held_out", "reward", *lanes.metrics) if name in lanes.metrics]
    finals = {name: lanes.final(name) for name in names}
    results = []
    for i, row in enumerate(lanes.rows):
        seed, scores = row.place["seed"], {name: {WHOLE: x[i]} for name, x in finals.items()}
        training = _training({**row.shared, **row.of_method, **row.place})
        training["steps"] = row.shared.get("sweep_steps")
        result = Result(row.folder or f"Seed {seed}", seed, scores, {}, None, training)
        if row.folder and lanes.has("held_out"):
            run = _run(at(row.folder))
            rest = {name: x for name, x in scores.items() if name not in run.scores}
            result = run._replace(scores=run.scores | rest)
        if saved := row.shared.get("rule"):  # which is about one number for each seed
            rule = Rule(**saved | {"metric": saved["metric"] or runs.default_metric})
            own = {name: x for name, x in scores.items() if name == rule.metric}
            result = result._replace(scores=result.scores | own, rule=rule)
        results.append(result)
    return results


def _folder(path: AnyPath) -> list[Result]:
    if path.name == "eval.json" or (path / "eval.json").is_file():
        return [_evaluation(Evaluation.load(path), str(path))]
    if (path / "metrics.npz").is_file():
        return _lanes(Runs.load(path))
    return [_run(path)] if (path / "metrics.jsonl").is_file() else []


def _paths(text: str) -> list[AnyPath]:
    """The paths that a name, a glob or a list with commas gives."""
    if (path := at(text)).exists():
        return [path]
    if "," in text.strip(", "):
        return [path for part in text.split(",") if part.strip() for path in _paths(part.strip())]
    found: list[AnyPath]
    if isinstance(path, BucketPath):
        bucket, _, pattern = path.key.partition("/")
        found = [*BucketPath(path.scheme, bucket).glob(pattern)]
    else:
        found = [*map(Path, sorted(glob.glob(str(path))))]
    require(found, f"There is nothing at {text}. Check the path.")
    return found


def read(side: Side) -> list[Result]:
    """A result for each seed of one side."""
    if isinstance(side, Evaluation):
        return [_evaluation(side, "An evaluation")]
    if isinstance(side, Runs):
        return _lanes(side)
    if isinstance(side, list | tuple) and side:
        return [result for each in side for result in read(each)]
    require(
        isinstance(side, Place) and side,
        f"Compare evaluations, slices of sweeps or folders such as run.out, not {side!r:.60}.",
    )
    named = lane_names.split(str(side))
    if named and not named[2] and (at(named[0]) / "metrics.npz").is_file():
        return _lanes(Runs(lane_table.load(str(side), strict=True)))
    results = []
    for path in dict.fromkeys(_paths(str(side))):
        inside: Iterable[AnyPath] = path.glob("*")
        found = _folder(path) or [x for inner in sorted(inside, key=str) for x in _folder(inner)]
        require(found, f"{path} holds no finished evaluation, run or sweep. Give the --out of one.")
        results += found
    return results
