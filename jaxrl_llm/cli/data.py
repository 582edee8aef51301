"""The `data` command, and the flags of every command that reads a data set."""

import json
import os
import re
import sys
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, Any

import tyro

from jaxrl_llm import notes, settings
from jaxrl_llm.cli import inheritance
from jaxrl_llm.cli.declaring import command
from jaxrl_llm.errors import require
from jaxrl_llm.settings import Prompting, setting

if TYPE_CHECKING:
    from jaxrl_llm.data import Table

_INHERIT = inheritance.help_of_inherit("If --model is a run, take its", not_taken=["stop"])


@dataclass(frozen=True, kw_only=True)
class DataFlags:
    """How to read a data set."""

    where: list[str] = setting([], metavar="COLUMN=A,B")
    """Keep the rows with one of these values. May repeat. COLUMN?=A,B keeps all of a source that
    lacks the column."""
    split: str | None = None
    """The split of a folder or a Hub id: by default train, or for eval test or validation."""
    data_config: str | None = None
    """The config of a folder or a Hub id that has several, such as de-en."""
    prompt_column: str | None = None
    """The prompts' column, if its name is unusual. Dots reach into structs."""
    answer_column: str | None = None
    """The gold answers' column, likewise."""
    language: str | None = None
    """Ask for each text's translation into this language, such as de, ja or zh."""
    references: str | None = setting(None, names_files=True)
    """A text file of translations, line for line with a text file of sources."""
    raw_columns: bool = False
    """Give your own rewards every column as it is in the data, as TRL does, and not as text."""

    def options(self) -> dict[str, Any]:
        """The flags that were given, as keywords of `data.load` and `tasks.from_file`."""
        options = settings.values(self, DataFlags)
        options["config"] = options.pop("data_config")
        return {name: value for name, value in options.items() if value not in (None, False, [])}


def _line(row: dict[str, Any]) -> bytes:
    """A row as JSON with no control characters. Raw columns stand in for the rewritten ones."""
    from jaxrl_llm.rewards.calling import BOOKKEEPING, ORIGINAL, RAW

    shown = {name: value for name, value in row.items() if name not in BOOKKEEPING}
    if row.get(RAW):
        shown |= {name: x for name, x in row.get(ORIGINAL, {}).items() if name != "prompt"}
    line = json.dumps(shown, ensure_ascii=False, default=str)
    line = re.sub("[\x7f-\x9f]", lambda found: f"\\u{ord(found[0]):04x}", line)
    return f"{line}\n".encode(errors="backslashreplace")


@command()
@dataclass(frozen=True, kw_only=True)
class Data(DataFlags, Prompting):
    """Print rows as the trainer reads them, one JSON object a line, and count those left out.

    Example: jaxrl-llm data gsm8k.jsonl | head
    """

    source: Annotated[tyro.conf.Positional[list[str]], tyro.conf.arg(metavar="FILE ...")]
    """JSON, JSON Lines, CSV, TSV, Parquet or text; a folder; or a Hub id. Several are mixed."""
    keep_unreadable: bool = False
    """Keep the rows that only your own reward could use: with no gold, or just another id."""
    model: str | None = setting(None, names_files=True)
    """Also check the prompts against this model's template and context. No weights are loaded."""
    max_prompt_tokens: int | None = None
    """The longest prompt, with --model: by default, what the context leaves."""
    max_new_tokens: int | None = None
    """The longest response, with --model: by default as train fits it to the data."""
    inherit: Annotated[bool, _INHERIT] = True

    def _fitting(self, table: "Table", asked: dict[str, Any]) -> tuple["Table", list[str]]:
        """The rows that fit the model, and notes on what its template leaves out."""
        from jaxrl_llm.policies.loading import without_weights
        from jaxrl_llm.tasks import limits, rendering
        from jaxrl_llm.tasks.text import TextTask, default_rewards

        thinking = asked["thinking"]
        prompting: dict[str, Any] = settings.values(asked, Prompting) | {"chat": table.chat}
        policy = without_weights(
            str(self.model), self.max_new_tokens, self.max_prompt_tokens, thinking
        )
        task = TextTask(table.rows, [lambda: []], **prompting)
        policy = limits.fitted(policy, task, given=not default_rewards(task.rows))
        tokenizer, limit = policy.tokenizer, policy.longest_prompt
        assert tokenizer is not None
        rows = task.rows
        prompts = [rendering.piece(task, x, tokenizer, rendering.thinks(x, thinking)) for x in rows]
        fits = [len(ids) <= limit for ids in rendering.encode(rows, prompts, tokenizer)]
        found = rendering.notes(task, table.rows, prompts, tokenizer, thinking)
        found += rendering.response_notes(task, table.rows, tokenizer)
        return table.keep(fits, f"a prompt too long for {limit} tokens"), found

    def run(self) -> None:
        """Print the rows to standard output and the counts to standard error."""
        from jaxrl_llm import data, rewards
        from jaxrl_llm.data import problems
        from jaxrl_llm.data.cells import count
        from jaxrl_llm.data.column_roles import NoPrompts
        from jaxrl_llm.data.table import load_for

        limit = self.max_prompt_tokens
        require(limit is None or limit >= 1, f"--max-prompt-tokens must be 1 or more, not {limit}.")
        require(self.model or limit is None, "--max-prompt-tokens needs --model, to count tokens.")
        asked = settings.values(self, Prompting) | {"thinking": True}
        inherited = inheritance.of(str(self.model), asked, self.inherit and bool(self.model))
        asked |= inherited.taken
        try:
            chat = bool(asked["chat"] or asked["system"])
            read = (
                problems.ColumnsRead()
                if self.keep_unreadable
                else problems.columns_read([rewards.math])
            )
            table = load_for(read, self.source, chat=chat, **self.options())
        except NoPrompts as error:
            if self.model or self.language or len(self.source) > 1:
                raise
            table = data.load_completions(self.source[0], **self.options())
            notes.say(f"{error} As it is, it suits only `eval --completions`.")
        table = table if self.keep_unreadable else table.gradable()
        table, of_template = self._fitting(table, asked) if self.model else (table, [])
        try:
            for row in table.rows:
                sys.stdout.buffer.write(_line(row))
            sys.stdout.flush()
        except BrokenPipeError:  # as from `| head`. Python would flush again on exit
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        total = f"{table.name}: {count(len(table.rows), 'row')} in all."
        for note in (*inherited.notes, *table.notes, *of_template, total):
            notes.say(note)
