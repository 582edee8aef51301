"""Text to token ids and back, through the model's own tokenizer and chat template."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, TypeAlias

from jaxrl_llm.errors import InputError, require
from jaxrl_llm.models.hub import read_json

Prompt: TypeAlias = str | Sequence[Mapping[str, Any]]
"""Plain text, or a conversation of `{"role": ..., "content": ...}` messages."""


class Tokenizer:
    """A model folder's tokenizer, with the ids that end a response."""

    def __init__(self, folder: Path) -> None:
        from transformers import AutoTokenizer

        require(
            any((folder / f).exists() for f in ("tokenizer.json", "vocab.json", "tokenizer.model")),
            f"{folder} has no tokenizer.json. Save the tokenizer beside the weights.",
        )
        try:
            self._inner: Any = AutoTokenizer.from_pretrained(folder)
        except Exception as error:
            raise InputError(f"The tokenizer in {folder} cannot be read: {error}") from None
        self.size: int = max(self._inner.get_vocab().values()) + 1
        self.has_chat_template = bool(self._inner.chat_template)
        # Stop ids are all that is taken from the checkpoint's generation settings.
        files = (folder / "generation_config.json", folder / "config.json")
        listed = [read_json(file).get("eos_token_id") for file in files if file.exists()]
        stops: set[int | None] = {self._inner.eos_token_id}
        for ids in listed:
            stops.update(ids if isinstance(ids, list) else [ids])
        self.stop_ids = tuple(sorted(i for i in stops if i is not None))

    def encode(self, prompt: Prompt) -> list[int]:
        """A prompt's ids. A conversation ends with the header of the assistant's turn."""
        if isinstance(prompt, str):
            bos = self._inner.bos_token
            typed_bos = bool(bos) and prompt.startswith(bos)
            return list(self._inner.encode(prompt, add_special_tokens=not typed_bos, verbose=False))
        require(
            self.has_chat_template,
            "The prompts are conversations, but the model has no chat template. "
            "Use an instruction-tuned model, or plain-text prompts.",
        )
        prefilled = prompt[-1]["role"] == "assistant"
        text = self._inner.apply_chat_template(
            list(prompt),
            tokenize=False,
            add_generation_prompt=not prefilled,
            continue_final_message=prefilled,
        )
        return list(self._inner.encode(text, add_special_tokens=False, verbose=False))

    def decode(self, ids: Sequence[int]) -> str:
        """A response's text, without stop tokens or other special ones."""
        kept = [i for i in ids if i not in self.stop_ids]
        return str(self._inner.decode(kept, skip_special_tokens=True))
