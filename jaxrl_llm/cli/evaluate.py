"""The `eval` command."""

import dataclasses
import datetime
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import tyro

from jaxrl_llm._paths import at
from jaxrl_llm.cli import episodes, inheritance
from jaxrl_llm.cli.data import Source, Sources
from jaxrl_llm.cli.episodes import Episodes, check_model
from jaxrl_llm.cli.hosts import Hosts
from jaxrl_llm.cli.rewards import Grading
from jaxrl_llm.errors import require

if TYPE_CHECKING:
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
_MODEL_FLAGS = ("max_new_tokens", "max_prompt_tokens", "temperature", "top_k", "top_p", "dtype")
_GENERATING = (
    *("model", "data", "limit", "language", "references"),
    *("chat", "system", "instruction", "no_thinking", "stop", "inherit", "mesh"),
    *episodes.FLAGS,
)


def _say(message: str) -> None:
    from jaxrl_llm import _hosts as hosts

    if hosts.is_first():
        print(message, file=sys.stderr)


@dataclasses.dataclass(kw_only=True)
class _Basics:
    """The flags that say what to score.

    A dataclass puts the fields of its last base class first, and `--help` keeps that order. So
    `Eval` names this class last.
    """

    model: str | None = None
    """A Hugging Face Hub id, a model's folder, a run's, RUN/best or RUN/checkpoints/STEP."""
    data: Sources = dataclasses.field(default_factory=list)
    """A file, a folder or a Hub id, or one of MATH-500, AMC23, AIME24, AIME25, Minerva,
    OlympiadBench and GSM8K. By default the prompts of the baseline's file. Repeat to pool
    several sources into one score."""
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


@dataclasses.dataclass(kw_only=True)
class Eval(Hosts, Episodes, Source, Grading, _Basics):
    """Score a model, or completions made elsewhere, with 95 percent intervals over problems.

    Example: jaxrl-llm eval --model runs/first --data math-500 --samples 8 --out evals/first
    """

    limit: int | None = None
    """Take only this many problems, from the start."""
    chat: bool = False
    """Send text in a `prompt` column as a user's message, as happens if the run did so."""
    system: str | None = None
    """A system message for every prompt that has none: by default the run's."""
    instruction: str | None = None
    """Text to end every question with, such as how to write the answer: by default the run's."""
    no_thinking: tyro.conf.FlagCreatePairsOff[bool] = False
    """Have a thinking model answer at once, as happens if the run did so."""
    stop: Annotated[tyro.conf.UseAppendAction[list[str]], tyro.conf.arg(metavar="TEXT")] = (
        dataclasses.field(default_factory=list)
    )
    r"""End a response at this text, which is cut from it. \n is a new line. Repeat for several."""
    inherit: bool = True
    """If --model is a run, take its --system, --instruction, --chat, --no-thinking, --stop and
    --max-new-tokens unless they are given."""
    max_new_tokens: int | None = None
    """The longest response: by default the run's, or 256."""
    max_prompt_tokens: int | None = None
    """Longer prompts are dropped and counted: by default, those that the context cannot hold."""
    temperature: float | None = None
    """The temperature at which --samples are drawn: by default 1."""
    top_k: int | None = None
    """Sample among this many likeliest tokens."""
    top_p: float | None = None
    """Sample among the likeliest tokens that hold this much probability."""
    dtype: Literal["float32", "bfloat16"] | None = None
    """The type to compute in: by default float32 on a CPU and bfloat16 elsewhere."""
    mesh: str | None = None
    """Sizes of the axes data, fsdp, expert and tensor, as in fsdp=8,tensor=2: by default some
    that fit."""
    batch: int = 32
    """The most responses to generate at once on a device. Lower it to save memory."""
    seed: int = 0
    """Fixes the samples."""
    monitor: tyro.conf.Suppress[list[str]] = dataclasses.field(default_factory=list)

    def _table(self, **more: Any) -> "Table":
        from jaxrl_llm import data

        given = [self.data] if isinstance(self.data, str) else self.data
        sources = [at(source) for source in given or [self.baseline or ""]]
        for source in sources:
            name = "" if source.exists() else str(source).lower().replace("-", "").replace("_", "")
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
        table = data.load(hub_id or [*map(str, sources)], **options | self.options() | more)
        if name == "minerva":  # its golds that are not whole numbers are rounded
            for row in table.rows:
                row["tolerance"] = 0.0 if row.get("answer", "").lstrip("-").isdecimal() else 0.01
        return table

    def _asked(self) -> dict[str, Any]:
        """The settings that a run named by --model supplies, unless flags do."""
        names = ["system", "instruction", "chat", "max_new_tokens"]
        if self.env or self.tools:
            names += ["max_turns", "max_turn_tokens"]
        given = {name: getattr(self, name) for name in names}
        given |= {"thinking": not self.no_thinking, "stop": inheritance.stop_strings(self.stop)}
        inherited = inheritance.of(str(self.model), given, self.inherit)
        for note in inherited.notes:
            _say(note)
        return given | inherited.taken

    def _model_options(self, asked: dict[str, Any]) -> dict[str, Any]:
        from jaxrl_llm.policies.loading import NEW_TOKENS, read_config, settings_folder

        new = NEW_TOKENS if asked["max_new_tokens"] is None else asked["max_new_tokens"]
        room = read_config(settings_folder(str(self.model))).context - new
        options = {"max_new_tokens": new, "max_prompt_tokens": max(room, 1)}
        options |= {name: asked[name] for name in ("thinking", "stop")}
        return options | {k: x for k in _MODEL_FLAGS if (x := getattr(self, k)) is not None}

    def _task(self, asked: dict[str, Any]) -> "TextTask":
        from jaxrl_llm import rewards, tasks
        from jaxrl_llm.evaluation import evaluate, wins
        from jaxrl_llm.tasks.files import usable

        functions, options = self.reward_functions(), self.episode_options()
        options |= {x: asked[x] for x in ("system", "instruction", *options) if x in asked}
        if self.env and not self.data:  # the seeds that training holds out
            task = tasks.from_environment(rewards=functions, held_out=self.limit or 128, **options)
            return dataclasses.replace(task, rows=task.held_out, held_out=())
        table = self._table(chat=bool(asked["chat"] or asked["system"]))
        if self.baseline:
            wins.baseline_outputs(self.baseline, table.rows[: self.limit])
        if not functions and any("answer" in row for row in table.rows):
            functions = [rewards.math]
        elif not (functions or self.env or self.tools):
            functions = [evaluate.ungraded]
        table = usable(table, functions) if functions else table
        options |= {x: getattr(table, x) for x in ("chat", "name", "notes")}
        return tasks.TextTask(table.rows[: self.limit], functions, **options)

    def _of_model(self, out: str) -> "Evaluation":
        from jaxrl_llm import _hosts as hosts
        from jaxrl_llm import policies
        from jaxrl_llm.cli import meshes, values
        from jaxrl_llm.evaluation import evaluate

        mesh, asked = values.mesh(self.mesh), self._asked()
        task = self._task(asked)
        judge = self.load_judge() if self.baseline else None
        options = self._model_options(asked)
        mesh = mesh or meshes.for_evaluation(str(self.model), options, task, self.batch)
        check_model(task, str(self.model))
        _say(f"Loading {self.model} for {len(task.rows):,} problems ...")
        with hosts.together():
            policy = policies.language_model(str(self.model), mesh=mesh, **options)
        options = {name: getattr(self, name) for name in ("samples", "seed", "batch", "baseline")}
        return evaluate.evaluate(policy, task, judge=judge, out=out, **options)

    def _of_completions(self, out: str) -> "Evaluation":
        from jaxrl_llm import data
        from jaxrl_llm.evaluation.evaluate import evaluate_completions

        for name in (*_GENERATING, *_MODEL_FLAGS):
            require(
                getattr(self, name) == getattr(Eval(), name),
                f"--{name.replace('_', '-')} does not apply to --completions. Remove one of them.",
            )
        options: dict[str, Any] = self.options() | {"completion_column": self.completion_column}
        table = data.load_completions(str(self.completions), **options)
        for note in table.notes:
            _say(note)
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
        require(
            self.completions or (self.model and (self.data or self.baseline or self.env)),
            "Give --model and --data or --env, or --completions FILE.",
        )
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
        require(
            not self.judge or self.baseline or {"rubric", "pairwise"} & {*self.reward},
            "--judge needs --baseline FILE for a win rate, or --reward rubric or pairwise.",
        )
        from jaxrl_llm import _hosts as hosts
        from jaxrl_llm.evaluation import evaluate, results
        from jaxrl_llm.run import stopping

        evaluate.check(self.samples, self.batch, self.seed)
        out = hosts.first(self.out or f"evals/{datetime.datetime.now():%Y%m%d-%H%M%S}")
        with hosts.together():
            results.require_free(out)
        with stopping.deferred(), stopping.at_once():  # so SIGTERM raises, as Ctrl-C does
            evaluation = (self._of_completions if self.completions else self._of_model)(out)
        if hosts.is_first():
            print(evaluation)
        _say(f"Done. The results are in {out}")
