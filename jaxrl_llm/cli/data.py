"""The `data` command, and the flags of every command that reads a data set."""

import json
import os
import sys
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, Any

import tyro

from jaxrl_llm.errors import require

if TYPE_CHECKING:
    from jaxrl_llm.data import Table


@dataclass(kw_only=True)
class Source:
    """How to read a data set."""

    split: str | None = None
    """The split of a folder or a Hub id: by default the training split, or the only one."""
    data_config: str | None = None
    """The config of a folder or a Hub id that has several, such as de-en."""
    prompt_column: str | None = None
    """The prompts' column, if its name is unusual. Dots reach into structs."""
    answer_column: str | None = None
    """The gold answers' column, likewise."""
    language: str | None = None
    """Ask for each text's translation into this language, such as de, ja or zh."""
    references: str | None = None
    """A text file of translations, line for line with a text file of sources."""

    def options(self) -> dict[str, Any]:
        """The flags that were given, as keywords of `data.load` and `tasks.from_file`."""
        names = ("split", "prompt_column", "answer_column", "language", "references")
        options = {name: getattr(self, name) for name in names} | {"config": self.data_config}
        return {name: value for name, value in options.items() if value is not None}


@dataclass(kw_only=True)
class Data(Source):
    """Print rows as the trainer reads them, one JSON object a line, and count those left out.

    Example: jaxrl-llm data gsm8k.jsonl | head
    """

    source: Annotated[tyro.conf.Positional[str], tyro.conf.arg(metavar="FILE")]
    """JSON, JSON Lines, CSV, TSV, Parquet or text; a folder; or a Hugging Face Hub id."""
    keep_unreadable: bool = False
    """Keep rows whose gold is not readable as maths, as training on your own reward does."""
    model: str | None = None
    """Also drop the prompts that are too long for this model. No weights are loaded."""
    max_prompt_tokens: int | None = None
    """The longest prompt, with --model: by default 1024, or what the context leaves."""
    max_new_tokens: int = 256
    """The longest response, with --model."""
    chat: bool = False
    """Take text in a `prompt` column for a user's message."""
    system: str | None = None
    """With --model, a system message for every prompt that has none."""

    def _fitting(self, table: "Table") -> "Table":
        from jaxrl_llm.models.tokenizer import Tokenizer
        from jaxrl_llm.policies.language import prompt_limit
        from jaxrl_llm.policies.loading import read_config, settings_folder
        from jaxrl_llm.tasks.encoded import render
        from jaxrl_llm.tasks.text import TextTask

        folder = settings_folder(str(self.model))
        config = read_config(folder)
        limit = prompt_limit(config, self.max_prompt_tokens, self.max_new_tokens)
        tokenizer = Tokenizer(folder)
        task = TextTask(table.rows, [lambda: []], chat=table.chat, system=self.system)
        prompts = (render(task, row["prompt"], tokenizer) for row in table.rows)
        fits = [len(tokenizer.encode(prompt)) <= limit for prompt in prompts]
        return table.keep(fits, f"a prompt too long for {limit} tokens")

    def run(self) -> None:
        """Print the rows to standard output and the counts to standard error."""
        from jaxrl_llm import data
        from jaxrl_llm.data._layout import NoPrompts

        limit = self.max_prompt_tokens
        require(limit is None or limit >= 1, f"--max-prompt-tokens must be 1 or more, not {limit}.")
        require(self.model or limit is None, "--max-prompt-tokens needs --model, to count tokens.")
        try:
            table = data.load(self.source, chat=self.chat or bool(self.system), **self.options())
        except NoPrompts as error:
            if self.model or self.language:
                raise
            table = data.load_completions(self.source, **self.options())
            print(f"{error} As it is, it suits only `eval --completions`.", file=sys.stderr)
        table = table if self.keep_unreadable else table.gradable()
        table = self._fitting(table) if self.model else table
        try:
            for row in table.rows:
                shown = {name: value for name, value in row.items() if name != "_row"}
                line = json.dumps(shown, ensure_ascii=False, default=str) + "\n"
                sys.stdout.buffer.write(line.encode(errors="backslashreplace"))
            sys.stdout.flush()
        except BrokenPipeError:  # as from `| head`. Python would flush again on exit
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        total = f"{table.name}: {len(table.rows):,} row{'s' * (len(table.rows) > 1)} in all."
        print(*table.notes, total, sep="\n", file=sys.stderr)
