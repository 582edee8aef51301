"""Text to token ids and back, through the model's own tokenizer and chat template."""

import functools
import re
from bisect import bisect_left
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, TypeAlias

from jinja2 import TemplateError

from jaxrl_llm.errors import InputError, require
from jaxrl_llm.models.hub import read_json

Prompt: TypeAlias = str | Sequence[Mapping[str, Any]]
"""Plain text, or a conversation of `{"role": ..., "content": ...}` messages."""
OPEN, CLOSE = "<think>", "</think>"


class Tokenizer:
    """A model folder's tokenizer, with the ids that end a response."""

    def __init__(self, folder: Path) -> None:
        from transformers import AutoTokenizer

        require(
            any((folder / f).exists() for f in ("tokenizer.json", "vocab.json", "tokenizer.model")),
            f"{folder} has no tokenizer.json. Save the tokenizer beside the weights.",
        )
        try:
            self._inner: Any = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
        except Exception as error:
            raise InputError(f"The tokenizer in {folder} cannot be read: {error}") from None
        self.folder = folder
        self.size: int = max(self._inner.get_vocab().values()) + 1
        self.has_chat_template = bool(self._inner.chat_template)
        self.writes_traces = "think>" in str(self._inner.chat_template)
        # Stop ids are all that is taken from the checkpoint's generation settings.
        files = (folder / "generation_config.json", folder / "config.json")
        listed = [read_json(file).get("eos_token_id") for file in files if file.exists()]
        stops: set[int | None] = {self._inner.eos_token_id}
        for ids in listed:
            stops.update(ids if isinstance(ids, list) else [ids])
        self.stop_ids = tuple(sorted(i for i in stops if i is not None))
        added = self._inner.added_tokens_decoder.items()
        self._unspoken = {i for i, x in added if x.special and x.content not in (OPEN, CLOSE)}
        self._unspoken.update(self.stop_ids)

    def _chat(self, messages: Sequence[Mapping[str, Any]], **options: Any) -> str:
        require(
            self.has_chat_template,
            "The prompts are conversations, but the model has no chat template. "
            "Use an instruction-tuned model, or plain-text prompts.",
        )
        try:
            return str(self._inner.apply_chat_template(list(messages), tokenize=False, **options))
        except (TemplateError, ValueError) as error:
            roles = ", ".join(message["role"] for message in messages)
            raise InputError(f"The chat template refuses the turns {roles}: {error}") from None

    def _text(self, prompt: Prompt, thinking: bool) -> str:
        if isinstance(prompt, str):
            return prompt
        if prompt[-1]["role"] == "assistant":
            return self._chat(prompt, continue_final_message=True)
        if thinking or not self.writes_traces:
            return self._chat(prompt, add_generation_prompt=True)
        # Qwen3's template has a switch. R1-Distill's has none, and may have opened the trace.
        text = self._chat(prompt, add_generation_prompt=True, enable_thinking=False)
        if text.rstrip().endswith(CLOSE):
            return text
        return text.removesuffix(f"{OPEN}\n").removesuffix(OPEN) + f"{OPEN}\n\n{CLOSE}\n\n"

    def _ids(self, text: str, raw: bool = False) -> list[int]:
        """Only `raw` text, which no template has seen, may be given a BOS."""
        bos = self._inner.bos_token
        special = raw and not (bos and text.startswith(bos))
        return list(self._inner.encode(text, add_special_tokens=special, verbose=False))

    def encode(self, prompt: Prompt, thinking: bool = True) -> list[int]:
        """A prompt's ids. A conversation ends with the header of the assistant's turn.

        Without `thinking`, a model that writes traces is also given an empty one.
        """
        return self._ids(self._text(prompt, thinking), isinstance(prompt, str))

    @functools.cached_property
    def _end_of_turn(self) -> str:
        turns = [{"role": role, "content": f"({role})"} for role in ("user", "assistant")]
        return self._chat(turns).rpartition("(assistant)")[2]

    def encode_response(
        self, prompt: Prompt, response: str, thinking: bool = True, finished: bool = True
    ) -> list[int]:
        """The ids that follow the prompt's. The template is bypassed, since it may drop a trace."""
        text, raw = self._text(prompt, thinking), isinstance(prompt, str)
        if text.rstrip().endswith(OPEN):
            response = re.sub(rf"^\s*{OPEN}\n?", "", response)
        if finished:
            end = self._inner.eos_token or "" if raw else self._end_of_turn
            response = response.removesuffix(end) + end
        before, whole = self._ids(text, raw), self._ids(text + response, raw)
        return whole[len(before) :] if whole[: len(before)] == before else self._ids(response)

    def decode(self, ids: Sequence[int]) -> str:
        """A response's text, without stop tokens or other special ones. A trace keeps its tags."""
        return str(self._inner.decode([i for i in ids if i not in self._unspoken]))

    def last_tag(self, ids: Sequence[int]) -> str | None:
        """`OPEN` or `CLOSE`, if a prompt's ids end with one."""
        ending = self.decode(ids[-16:]).rstrip()
        return next((tag for tag in (OPEN, CLOSE) if ending.endswith(tag)), None)

    def trace_length(self, ids: Sequence[int]) -> int:
        """How many of a response's ids it takes to close the trace, or -1 if they never do."""
        count = bisect_left(range(len(ids) + 1), True, key=lambda n: CLOSE in self.decode(ids[:n]))
        return count if count <= len(ids) else -1
