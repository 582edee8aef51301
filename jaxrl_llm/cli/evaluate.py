"""The `eval` command."""

import dataclasses
import datetime
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import tyro

from jaxrl_llm import notes, settings
from jaxrl_llm.cli import config, inheritance
from jaxrl_llm.cli.data import DataFlags
from jaxrl_llm.cli.declaring import command
from jaxrl_llm.cli.episodes import Episodes, check_model
from jaxrl_llm.cli.launch import Launch
from jaxrl_llm.cli.rewards import Grading
from jaxrl_llm.errors import InputError, require
from jaxrl_llm.settings import EpisodeLimits, Generation, Prompting, setting
from jaxrl_llm.storage.paths import Place, at

if TYPE_CHECKING:
    from jaxrl_llm.cli.like_the_run import TrainedRun
    from jaxrl_llm.data import Table
    from jaxrl_llm.evaluation.results import Evaluation
    from jaxrl_llm.tasks import TextTask

_BENCHMARKS: dict[str, tuple[str, dict[str, Any]]] = {
    "math500": ("HuggingFaceH4/MATH-500", {"split": "test"}),
    "amc23": ("math-ai/amc23", {"split": "test"}),
    "aime24": ("HuggingFaceH4/aime_2024", {"split": "train"}),
    "aime25": ("math-ai/aime25", {"split": "test"}),
    "minerva": ("math-ai/minervamath", {"split": "test"}),
    "olympiadbench": ("Hothan/OlympiadBench", {"config": "OE_TO_maths_en_COMP", "split": "train"}),
    "gsm8k": ("openai/gsm8k", {"config": "main", "split": "test"}),
}
_INHERIT = inheritance.help_of_inherit(
    "If --model is a run, take its rewards, tools and environment, and its", to_evaluate=True
)
_WHAT_TO_SCORE = "Give --model and --data or --env, or --model RUN, or --completions FILE."
_GENERATING = (
    *("model", "data", "limit", "language", "references", "no_thinking", "inherit", "mesh"),
    *("monitor", *settings.names(Prompting, Episodes, Generation)),
)


def _benchmark(source: Place) -> str | None:
    """The benchmark that `source` names, unless there is a file or a folder of that name."""
    name = str(source).lower().replace("-", "").replace("_", "")
    return name if name in _BENCHMARKS and not at(source).exists() else None


@command(without=("thinking",))
@dataclasses.dataclass(frozen=True, kw_only=True)
class Eval(Grading, DataFlags, Generation, Prompting, Episodes, Launch):
    """Score a model, or completions made elsewhere, with 95 percent intervals over problems.

    Example: jaxrl-llm eval --model runs/first --data math-500 --samples 8 --out evals/first
    """

    model: str | None = setting(None, names_files=True)
    """A Hugging Face Hub id, a model's folder, a run's, RUN/best or RUN/checkpoints/STEP."""
    data: list[str] = setting([], names_files=True, metavar="SOURCE")
    """A file, a folder or a Hub id, or one of MATH-500, AMC23, AIME24, AIME25, Minerva,
    OlympiadBench and GSM8K. By default the baseline's prompts, or those that the run held out.
    Repeat to score several sources, each alone and all pooled."""
    completions: str | None = None
    """In place of a model and data: rows of `completion` and `answer` made elsewhere."""
    completion_column: str | None = None
    """The column to grade in --completions, if its name is unusual or there are several."""
    samples: int = 0
    """Responses to draw for each problem, besides the greedy one. With --completions that have no
    prompt or id: how many rows in a row belong to one problem."""
    baseline: str | None = None
    """A file of prompts and outputs, or an evaluation's folder, for a win rate by --judge."""
    out: str | None = None
    """The folder for eval.json and graded.jsonl: by default a new one under evals/."""
    limit: int | None = None
    """Take only this many problems, from the start."""
    no_thinking: tyro.conf.FlagCreatePairsOff[bool] = False
    """Have a thinking model answer at once, as happens if the run did so."""
    inherit: Annotated[bool, _INHERIT] = True
    max_new_tokens: int | None = None
    """The longest response: by default the run's, or fitted to the data and the context."""
    temperature: float | None = None  # type: ignore[assignment]
    """The temperature at which --samples are drawn: by default 1."""
    mesh: str | None = None
    """Sizes of the axes data, fsdp, expert and tensor, as in fsdp=8,tensor=2: by default some
    that fit."""
    batch: int = 32
    """How many of the longest responses a device has memory for. Lower it to save memory."""
    seed: int = 0
    """Fixes the samples."""

    def _table(self, read: Any = None, **more: Any) -> "Table":
        """The data's rows. `read` says which of its columns tell problems apart."""
        from jaxrl_llm.data.table import load_for

        given = [self.data] if isinstance(self.data, str) else self.data
        sources = [at(source) for source in given or [self.baseline or ""]]
        for source in sources:
            name = _benchmark(source) or ""
            require(
                not (source / "eval.json").is_file(),
                f"{source} is an evaluation and not a data set. Give --data, as that evaluation "
                "did.",
            )
            require(
                len(sources) == 1 or name not in _BENCHMARKS,
                f"{source} is a benchmark, which is scored by itself. Run eval for each --data.",
            )
        hub_id, options = _BENCHMARKS.get(name, (None, {}))
        options = options | self.options() | more
        table = load_for(read, hub_id or [*map(str, sources)], to_score=True, **options)
        if name == "minerva":  # its golds that are not whole numbers are rounded
            for row in table.rows:
                row["tolerance"] = 0.0 if row.get("answer", "").lstrip("-").isdecimal() else 0.01
        return table

    def _typed(self, names: Sequence[str]) -> dict[str, Any]:
        """Those of these flags that do not have their default values."""
        return {name: x for name in names if (x := getattr(self, name)) != getattr(Eval(), name)}

    def _graded_like(self, run: "TrainedRun") -> "Eval":
        """These flags, with the run's rewards, tools and environment where none are given.

        A benchmark has its own grading and poses its own problems. A baseline's judge grades too.
        """
        from jaxrl_llm.cli import like_the_run

        is_benchmark = any(map(_benchmark, self.data))
        names = ["tools", "tool_seconds"] if is_benchmark else ["env", "tools", "tool_seconds"]
        offered = run.episodes(names, has_own=bool(self.env or self.tools))
        if not (self.baseline or is_benchmark):
            offered |= run.grading(has_rewards=bool(self.reward))
        taken = config.not_replaced(offered, self._typed(like_the_run.GRADING_AND_EPISODES))
        if self.judge and not self.judge_url:  # another judge is not at the run's endpoint
            taken = {name: x for name, x in taken.items() if not name.startswith("judge")}
        if taken:
            notes.say(f"Graded as in the run: {inheritance.as_flags(taken)}")
        return dataclasses.replace(self, **taken)

    def _asked(self, takes_limit: bool) -> dict[str, Any]:
        """The settings that a run named by --model supplies, unless flags do."""
        groups = [Prompting, Generation, *([EpisodeLimits] if self.env or self.tools else [])]
        given = inheritance.given(self, *groups) | {"thinking": not self.no_thinking}
        not_taken = [] if takes_limit else ["max_new_tokens"]
        inherited = inheritance.of(
            str(self.model), given, self.inherit, to_evaluate=True, not_taken=not_taken
        )
        for note in inherited.notes:
            notes.say(note)
        return given | inherited.taken

    def _task_options(self, asked: dict[str, Any]) -> dict[str, Any]:
        """Those of the `asked` settings that go to the task. The data has a say in `chat`."""
        names = settings.names(Prompting, EpisodeLimits)
        return {name: asked[name] for name in names if name in asked and name != "chat"}

    def _held_out_by(self, run: "TrainedRun", asked: dict[str, Any]) -> "TextTask":
        from jaxrl_llm.cli.like_the_run import GRADING_AND_EPISODES
        from jaxrl_llm.data.known_columns import RESPONSES

        for name in self.options().keys() - {"raw_columns"}:
            raise InputError(f"--{name.replace('_', '-')} needs --data.")
        task = run.held_out(self._typed(GRADING_AND_EPISODES))
        options = self._task_options(asked)
        rows = task.rows[: self.limit]
        if not task.rewards:  # the model now writes its own responses
            rows = [{k: x for k, x in row.items() if k not in RESPONSES} for row in rows]
        options |= {"rewards": task.rewards or self._usual_rewards(rows)}
        return dataclasses.replace(task, rows=rows, chat=task.chat or self.chat, **options)

    def _usual_rewards(self, rows: Sequence[Mapping[str, Any]]) -> list[Any]:
        from jaxrl_llm import rewards
        from jaxrl_llm.evaluation import scoring

        if any("answer" in row for row in rows):
            return [rewards.math]
        return [] if self.env or self.tools else [scoring.ungraded]

    def _task(self, asked: dict[str, Any]) -> "TextTask":
        from jaxrl_llm import rewards, tasks
        from jaxrl_llm.data import problems
        from jaxrl_llm.evaluation import wins
        from jaxrl_llm.tasks.files import usable

        functions, options = self.reward_functions(), self.episode_options()
        options |= self._task_options(asked)
        options["monitors"] = self.monitor_functions()
        if self.env and not self.data:  # the seeds that training holds out
            task = tasks.from_environment(rewards=functions, held_out=self.limit or 128, **options)
            return dataclasses.replace(task, rows=task.held_out, held_out=())
        graders = [*(functions or [rewards.math]), *options["monitors"]]
        read = problems.columns_read(graders, options["environment"])
        table = self._table(read, chat=bool(asked["chat"] or asked["system"]))
        if self.baseline:
            wins.baseline_outputs(self.baseline, table.rows[: self.limit])
        functions = functions or self._usual_rewards(table.rows)
        table = usable(table, functions) if functions else table
        options |= {x: getattr(table, x) for x in ("chat", "name", "notes")}
        return tasks.TextTask(table.rows[: self.limit], functions, **options)

    def _require_judged(self) -> None:
        require(
            not self.judge
            or self.baseline
            or {"rubric", "pairwise"} & {*self.reward, *self.monitor},
            "--judge needs --baseline FILE for a win rate, or --reward rubric or pairwise.",
        )

    def _of_model(self, out: str) -> "Evaluation":
        from jaxrl_llm.cli.like_the_run import TrainedRun

        run = TrainedRun.of(str(self.model)) if self.inherit else None
        names_problems = bool(self.data or self.baseline or self.env)
        require(run or names_problems, _WHAT_TO_SCORE)
        flags = self._graded_like(run) if run else self
        flags._require_judged()
        asked = flags._asked(takes_limit=not run or run.limit_applies(not names_problems))
        task = flags._held_out_by(run, asked) if run and not names_problems else flags._task(asked)
        answers_only = bool(run and run.settings.get("answers_only") and not self.baseline)
        options = {k: x for k, x in settings.values(asked, Generation).items() if x is not None}
        return flags._scored(task, options, answers_only, out)

    def _scored(
        self, task: "TextTask", options: dict[str, Any], answers_only: bool, out: str
    ) -> "Evaluation":
        from jaxrl_llm import hosts, policies
        from jaxrl_llm.cli import values
        from jaxrl_llm.cli.named_models import shapes_of
        from jaxrl_llm.evaluation import evaluate, scoring
        from jaxrl_llm.jobs import meshes

        mesh = values.mesh(self.mesh)
        judge = self.load_judge() if self.baseline else None
        mesh = mesh or meshes.for_evaluation(
            lambda: shapes_of(str(self.model), options), task, self.batch
        )
        check_model(task, str(self.model))
        if not judge and all(x is scoring.ungraded for x in task.rewards):
            notes.say(
                "The responses will be saved with no score. For one, give --reward or --baseline."
            )
        notes.say(f"Loading {self.model} for {len(task.rows):,} problems ...")
        with hosts.together():
            policy = policies.language_model(str(self.model), mesh=mesh, **options)
        options = {name: getattr(self, name) for name in ("samples", "seed", "batch", "baseline")}
        return evaluate.evaluate(
            policy, task, answers_only=answers_only, judge=judge, out=out, **options
        )

    def _of_completions(self, out: str) -> "Evaluation":
        from jaxrl_llm import data
        from jaxrl_llm.evaluation.completions import evaluate_completions

        self._require_judged()
        for name in self._typed(_GENERATING):
            raise InputError(
                f"--{name.replace('_', '-')} does not apply to --completions. Remove one of them."
            )
        options: dict[str, Any] = self.options() | {"completion_column": self.completion_column}
        table = data.load_completions(str(self.completions), **options)
        for note in table.notes:
            notes.say(note)
        return evaluate_completions(
            table.rows,
            self.reward_functions() or None,
            samples=self.samples,
            model=str(table.rows[0].get("generator") or Path(table.name).stem),
            baseline=self.baseline,
            judge=self.load_judge() if self.baseline else None,
            out=out,
        )

    def run(self) -> None:
        """Print the scores. Whatever is cheap to check comes before a model is loaded."""
        require(self.completions or self.model, _WHAT_TO_SCORE)
        require(
            self.completions or not self.completion_column,
            "--completion-column needs --completions.",
        )
        require(
            self.limit is None or self.limit > 0, f"--limit must be 1 or more, not {self.limit}."
        )
        require(
            self.judge or not self.baseline, "--baseline needs --judge, to compare the outputs."
        )
        from jaxrl_llm import hosts
        from jaxrl_llm.evaluation import results, scoring
        from jaxrl_llm.hosts import stopping

        scoring.check(self.samples, self.batch, self.seed)
        out = hosts.first(self.out or f"evals/{datetime.datetime.now():%Y%m%d-%H%M%S}")
        with hosts.together():
            results.require_free(out)
        with stopping.deferred(), stopping.at_once():  # so SIGTERM raises, as Ctrl-C does
            evaluation = (self._of_completions if self.completions else self._of_model)(out)
        if hosts.is_first():
            print(evaluation)
        notes.say(f"Done. The results are in {out}")
