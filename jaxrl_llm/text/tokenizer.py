"""Text to token ids and back, through the model's own tokenizer and chat template."""

import functools
import inspect
import itertools
import os
import re
from bisect import bisect_left
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

from jinja2 import TemplateError

from jaxrl_llm.errors import InputError, require
from jaxrl_llm.text import dates, think_tags, tokenizer_files, tool_data
from jaxrl_llm.text.endings import Endings
from jaxrl_llm.text.prompts import Prompt as Prompt
from jaxrl_llm.text.prompts import is_prefilled, written_tag
from jaxrl_llm.text.think_tags import CLOSE as CLOSE
from jaxrl_llm.text.think_tags import OPEN as OPEN

Options: TypeAlias = Mapping[str, Any] | None
"""A chat template's `tools`, and any variables of its own."""
_ASK = {"role": "user", "content": "(user)"}
_REPLY = {"role": "assistant", "content": "(assistant)"}
_AT_ONCE = 512  # texts, which the tokenizer shares out among the cores


class Piece(NamedTuple):
    """A text to encode where it follows `start`, whose own ids stay as they are.

    `raw` says that no chat template wrote them. Only raw text gets the tokenizer's special tokens,
    such as BOS, since a template writes its own.
    """

    text: str
    raw: bool = False
    start: str | None = None


class Tokenizer:
    """The tokenizer in a model's folder, with its chat template and the ways a response ends.

    `stop` gives the user's stop strings. `size` counts the ids that both the tokenizer and the
    model have: Gemma 3's tokenizer adds a token for images, which its smallest models lack.
    """

    def __init__(self, folder: Path, stop: Sequence[str] = ()) -> None:
        self._inner: Any = tokenizer_files.load(folder)
        self._inner.chat_template = dates.pinned(self._inner.chat_template)
        self.folder = folder
        self.has_chat_template = bool(self._inner.chat_template)
        self.writes_traces = "think>" in str(self._inner.chat_template)
        self.demands = tool_data.Demands(self._apply_template)
        self.endings = Endings(self._inner, folder, self._chat, stop)
        self.stop_ids = self.endings.ids
        count: int = max(self._inner.get_vocab().values()) + 1
        self.size = min(count, tokenizer_files.embedding_rows(folder) or count)
        if self.size < count:
            self._require_spare(range(self.size, count))

    def _require_spare(self, ids: range) -> None:
        """Refuse unless `ids` are of added tokens that no ordinary text or response needs."""
        needed = {*ids} - {*self._inner.get_added_vocab().values()}
        needed = {id for id in needed if self._inner.convert_ids_to_tokens(id) is not None}
        ending = self._inner.encode(self.endings.of_turn, add_special_tokens=False)
        require(
            not (needed or any(id in ids for id in ending)),
            f"The tokenizer has {ids.stop} ids but the model only {ids.start}. "
            "Use the tokenizer that belongs to this model.",
        )

    @functools.cached_property
    def own_stop_ids(self) -> tuple[int, ...]:
        """The ids at which the checkpoint says that it stops, whatever its chat template writes."""
        listed = tokenizer_files.listed_stop_ids(self.folder)
        return tuple(sorted(listed or {self._inner.eos_token_id} - {None}))

    def relabel(self, copy: Path) -> None:
        """Make transformers encode as this does, in a folder with a `copy` of its files."""
        tokenizer_files.relabel(copy, self._inner)

    def _chat(self, messages: Sequence[Mapping[str, Any]], **options: Any) -> str:
        if options.get("tools"):
            options["tools"] = self.demands.tools(options["tools"])
        return self._apply_template(self.demands.messages(messages), **options)

    def _apply_template(self, messages: Sequence[Mapping[str, Any]], **options: Any) -> str:
        require(
            self.has_chat_template,
            "The prompts are conversations, but the model has no chat template. "
            "Use an instruction-tuned model, or plain-text prompts.",
        )
        try:
            return str(self._inner.apply_chat_template(list(messages), tokenize=False, **options))
        except (TemplateError, TypeError, ValueError) as error:
            roles = ", ".join(message["role"] for message in messages)
            raise InputError(f"The chat template refuses the turns {roles}: {error}") from None

    def require_same_ids(self, teacher: "Tokenizer") -> None:
        """Refuse a teacher unless each of this tokenizer's tokens has the same id in its own."""
        theirs = teacher._inner.get_vocab()
        for token, id in self._inner.get_vocab().items():
            if id < self.size and theirs.get(token) != id:
                raise InputError(
                    f"The token {token!r} has the id {id} in {self.folder}, and "
                    f"{theirs.get(token, 'none')} in the teacher's {teacher.folder}. A teacher "
                    "reads the policy's own token ids, so use one with the same tokenizer."
                )

    def template_names(self, variable: str) -> bool:
        """Whether the chat template's source mentions `variable`."""
        return bool(re.search(rf"\b{re.escape(variable)}\b", str(self._inner.chat_template)))

    @functools.cached_property
    def _reserved(self) -> set[str]:
        """The arguments of `apply_chat_template` itself, which a row of data may not override."""
        own = inspect.signature(self._inner.apply_chat_template).parameters
        return {*own, "self", "messages", "conversations"} - {"tools", "documents"}

    def as_sent(self, prompt: Prompt, chat: bool, system: str | None) -> Prompt:
        """Apply the `chat` and `system` settings to a prompt.

        With either, plain text becomes a user's message, if the model has a chat template. `system`
        is put first, unless the conversation already starts with a system message.
        """
        if isinstance(prompt, str):
            if not (self.has_chat_template and (chat or system)):
                return f"{system}\n\n{prompt}" if system else prompt
            prompt = [{"role": "user", "content": prompt}]
        if system and prompt[0]["role"] != "system":
            return [{"role": "system", "content": system}, *prompt]
        return prompt

    def _switched(self, options: Options, thinking: bool) -> dict[str, Any]:
        """The options, with the template's switch for traces. Its default may be either way."""
        options = dict(options or {})
        if reserved := self._reserved.intersection(options):
            raise InputError(f"chat_template_kwargs may not set {min(reserved)}. Remove it.")
        if self.writes_traces or "enable_thinking" in options:
            options["enable_thinking"] = thinking
        if self._has_other_switch:
            options.setdefault("thinking", thinking)
        return options

    @functools.cached_property
    def _has_other_switch(self) -> bool:
        """Whether the switch is called `thinking`, as in DeepSeek-V3.1's template."""
        names = self.template_names
        return self.writes_traces and names("thinking") and not names("enable_thinking")

    @functools.cached_property
    def empty_trace(self) -> str:
        """What the template writes in place of a trace, or else Qwen3's empty trace."""
        header = self._chat([_ASK], add_generation_prompt=True, **self._switched(None, False))
        return think_tags.empty_trace_of(header) or think_tags.EMPTY

    @functools.cached_property
    def closes_trace_by_default(self) -> bool:
        """Whether the template writes an empty trace unless it is told to think."""
        header = self._chat([_ASK], add_generation_prompt=True) if self.writes_traces else ""
        return bool(think_tags.empty_trace_of(header))

    @functools.cached_property
    def gap(self) -> str:
        """The spaces that the template writes between a header and a reply, as Mistral's does."""
        header = self._chat([_ASK], add_generation_prompt=True)
        gap = self._chat([_ASK, _REPLY]).rpartition(_REPLY["content"])[0].removeprefix(header)
        return gap if gap.isspace() else ""

    def with_header(
        self,
        messages: Sequence[Mapping[str, Any]],
        thinking: bool,
        options: Options,
        traced: bool | None,
    ) -> str:
        """Render whole messages and the header of a reply. `text` describes the arguments."""
        text = self._chat(messages, add_generation_prompt=True, **self._switched(options, thinking))
        if not self.writes_traces or (thinking and traced is None):
            return text
        return think_tags.opened(text) if traced else think_tags.closed(text, self.empty_trace)

    def text(
        self,
        prompt: Prompt,
        thinking: bool = True,
        options: Options = None,
        traced: bool | None = None,
    ) -> str:
        """Render a prompt with the chat template, as the model reads it. Plain text is unchanged.

        If the last message is the assistant's, it is left open for the model to continue. Without
        `thinking`, a model that writes traces is given an empty one, so that it answers directly.
        A switch in the conversation, such as SmolLM3's `/no_think`, may do the same.

        Give `traced` if it is known whether the reply has a trace. The header then fits that
        reply, whatever any switch says.
        """
        if isinstance(prompt, str):
            return prompt
        if not is_prefilled(prompt):
            return self.with_header(prompt, thinking, options, traced)
        # Templates drop or move a trace in a reply, so such a reply is appended to its header.
        *earlier, last = prompt
        said: str = last["content"]
        if earlier and self.writes_traces and (traced or think_tags.has_trace(said)):
            header = self.with_header(earlier, True, options, True)
            said = think_tags.with_opening(said)
            return header + (think_tags.without_opening(said) if think_tags.opens(header) else said)
        if earlier and (CLOSE in said or (self.writes_traces and not thinking)):
            return self.with_header(earlier, thinking, options, False) + said
        return self._chat(prompt, continue_final_message=True, **self._switched(options, thinking))

    def ids(self, text: str, raw: bool = False) -> list[int]:
        """The ids of one text. `Piece` explains `raw`."""
        return next(self.each_ids([Piece(text, raw)]))

    def ids_after(self, start: str, text: str, raw: bool = False) -> list[int]:
        """The ids of `text` where it follows `start`, whose own ids stay as they are."""
        return next(self.each_ids([Piece(text, raw, start)]))

    def each_ids(self, pieces: Iterable[Piece]) -> Iterator[list[int]]:
        """The ids of each piece. Many are encoded at once, but one is refused only in its turn."""
        waiting = iter(pieces)
        while part := [*itertools.islice(waiting, _AT_ONCE)]:
            starts = [(self._needed_start(x), x.raw) for x in part]
            wholes = [(start + x.text, raw) for (start, raw), x in zip(starts, part, strict=True)]
            needed = [start for start, x in zip(starts, part, strict=True) if x.start is not None]
            ids = self._encoded([*wholes, *needed])
            for piece, start, whole in zip(part, starts, wholes, strict=True):
                before = [] if piece.start is None else ids[start]
                if self._known(ids[whole])[: len(before)] == before:
                    yield ids[whole][len(before) :]
                else:  # a token spans the two
                    yield self.ids(piece.text)

    def _encoded(self, texts: Sequence[tuple[str, bool]]) -> dict[tuple[str, bool], list[int]]:
        """The ids of each distinct pair of a text and its `raw`."""
        bos, found = self._inner.bos_token, dict[tuple[str, bool], list[int]]()
        special = {(text, raw): raw and not (bos and text.startswith(bos)) for text, raw in texts}
        for adds in {*special.values()}:
            own = [key for key, x in special.items() if x == adds]
            found.update(zip(own, self._encode_all([text for text, _ in own], adds), strict=True))
        return found

    def _encode_all(self, texts: list[str], adds_special: bool) -> list[list[int]]:
        """The ids of each text. A shared start, such as a system message, is encoded once."""
        may_share = len(texts) > 1 and not adds_special
        shared = os.path.commonprefix(texts) if may_share else ""  # noqa: RUF071
        cut, divider = max([(0, ""), *((shared.rfind(x), x) for x in self._dividers)])
        if not cut:
            return tokenizer_files.encode(self._inner, texts, adds_special)
        # Both parts have the divider, since it may swallow the spaces on either side of it.
        parts = [shared[:cut] + divider, *(text[cut:] for text in texts)]
        start, *rests = tokenizer_files.encode(self._inner, parts, False)
        return [start[:-1] + rest for rest in rests]

    def _known(self, ids: list[int]) -> list[int]:
        if ids and max(ids) >= self.size:
            raise InputError(
                f"A text holds {self._inner.convert_ids_to_tokens(max(ids))!r}, for which the "
                f"tokenizer has the id {max(ids)}, but the model has only {self.size} ids. "
                "Remove it from the text."
            )
        return ids

    def _needed_start(self, piece: Piece) -> str:
        """As much of the end of a piece's `start` as can change how its text is encoded."""
        if piece.raw or not piece.start:
            return piece.start or ""
        return piece.start[max([0, *map(piece.start.rfind, self._dividers)]) :]

    @functools.cached_property
    def _dividers(self) -> list[str]:
        """The template's added tokens at which the tokenizer always splits a text first."""
        if self._inner.split_special_tokens or not self._inner.is_fast:
            return []
        added, template = self._inner.added_tokens_decoder.values(), str(self._inner.chat_template)
        plain = [x.content for x in added if not (x.normalized or x.single_word)]
        written = [x for x in plain if x.strip() == x and x in template]
        return [x for x in written if sum(x in other.content for other in added) == 1]

    def encode(
        self,
        prompt: Prompt,
        thinking: bool = True,
        options: Options = None,
        traced: bool | None = None,
    ) -> list[int]:
        """The ids of a prompt's `text`. A conversation ends with the header of the reply."""
        return self.ids(self.text(prompt, thinking, options, traced), isinstance(prompt, str))

    def with_tool_calls(self, response: str, calls: Sequence[Mapping[str, Any]]) -> str | None:
        """Append tool `calls` to a response's text, as the chat template would write them.

        Returns None if the template has no way to write them.
        """
        if len(calls) > 1 and self.demands.single_calls:
            return None
        trace = re.match(rf"(?s)(.*{CLOSE}\s*)?", response)[0]  # type: ignore[index]
        said = response[len(trace) :]
        start, _, end = self._chat([_ASK, _REPLY]).rpartition(_REPLY["content"])
        whole = self._chat([_ASK, {**_REPLY, "content": said, "tool_calls": calls}])
        if not whole.startswith(start):  # Mistral writes a space before words, and not before calls
            start = start.rstrip(" ")
        written = whole.removeprefix(start).removesuffix(end)
        names = [call["function"]["name"] for call in calls]
        is_whole = said.strip() in written and all(x in written.replace(said, "", 1) for x in names)
        return trace + written if whole.startswith(start) and is_whole else None

    def response_piece(
        self, prompt: Prompt, response: str, finished: bool = True, start: str | None = None
    ) -> Piece:
        """A given response, to be encoded as the ids that follow the prompt's ids.

        `start` is the text just before the response, by default that of the prompt. A `finished`
        response gets the token that would have stopped the sampler. The response is not passed
        through the chat template, which might drop its trace.
        """
        start, raw = self.text(prompt) if start is None else start, isinstance(prompt, str)
        if written_tag(prompt) == OPEN or think_tags.opens(start):
            response = think_tags.without_opening(response)
        if finished:
            response = self.endings.close(response, in_conversation=not raw)
        return Piece(response, raw, start)

    def encode_response(
        self, prompt: Prompt, response: str, finished: bool = True, start: str | None = None
    ) -> list[int]:
        """The ids of a `response_piece`."""
        return next(self.each_ids([self.response_piece(prompt, response, finished, start)]))

    def decode(self, ids: Sequence[int]) -> str:
        """A response's text, without stop and padding tokens.

        It is cut at any stop string, which stays if it closes something.
        """
        return self.endings.text(ids)

    def decode_all(self, ids: Sequence[int]) -> str:
        """The text of every one of `ids`, with stop tokens and other special ones."""
        return str(self._inner.decode(ids, clean_up_tokenization_spaces=False))

    def last_tag(self, prompt: Prompt, ids: Sequence[int]) -> str | None:
        """Like `written_tag`, but it also finds a tag that the template put at the end of `ids`."""
        if tag := written_tag(prompt):
            return tag
        ending = self._inner.decode(ids[-16:]).rstrip()
        return next((tag for tag in (OPEN, CLOSE) if ending.endswith(tag)), None)

    @functools.cached_property
    def _header(self) -> str:
        """What the template writes to start a reply, up to any trace."""
        before, whole = (self._chat([_ASK], add_generation_prompt=x) for x in (False, True))
        added = whole.removeprefix(before) or whole.rpartition(_ASK["content"])[2]
        return added.partition(OPEN)[0]

    def is_conversation(self, ids: Sequence[int]) -> bool:
        """Whether a prompt with these ids was written by the chat template."""
        return self.has_chat_template and self._header in self._inner.decode(ids)

    def last_tag_in(self, ids: Sequence[int]) -> str | None:
        """`last_tag`, for a prompt of which only the ids are known."""
        text = self._inner.decode(ids)
        if not (self.is_conversation(ids) and self._header):
            return self.last_tag(text, ids)
        reply = {"role": "assistant", "content": text.rpartition(self._header)[2]}
        return self.last_tag([reply], ids)

    def trace_length(self, ids: Sequence[int]) -> int:
        """The number of a response's tokens up to the end of `</think>`, or -1 without one."""
        text = self.endings.whole_text
        count = bisect_left(range(len(ids) + 1), True, key=lambda n: CLOSE in text(ids[:n]))
        return count if count <= len(ids) else -1
