"""Load a tokenizer so that it encodes as its `tokenizer.json` does, here and in an export.

`AutoTokenizer` does not promise that. It takes only the vocabulary from that file, and builds the
rest from the class that the folder names. Many models name `LlamaTokenizer` and are something else.
"""

import inspect
import json
from pathlib import Path
from typing import Any

from jaxrl_llm.errors import InputError, require
from jaxrl_llm.models.huggingface.hub import read_json
from jaxrl_llm.models.huggingface.peft import base_folder

PATTERNS = (
    *("tokenizer*.json", "tokenizer.model", "vocab.json", "merges.txt"),
    *("special_tokens_map.json", "added_tokens.json"),
    *("chat_template.jinja", "additional_chat_templates/*.jinja"),
)
_FILE, _SETTINGS = "tokenizer.json", "tokenizer_config.json"
_AS_IN_THE_FILE = ("PreTrainedTokenizerFast", "TokenizersBackend")  # transformers 4 has the first
_ROLES = tuple(f"{x}_token" for x in ("bos", "eos", "unk", "sep", "pad", "cls", "mask"))


def files_in(folder: Path) -> list[Path]:
    """The files of the tokenizer in a model's folder, with its chat templates."""
    return [file for pattern in PATTERNS for file in folder.glob(pattern)]


def _read(path: Path) -> dict[str, Any]:
    return read_json(path) if path.is_file() else {}


def _named_class(folder: Path) -> Any:
    """The class that the folder names, or else that of its kind of model. None if it is unknown."""
    import transformers

    config = _read(folder / "config.json")
    name = _read(folder / _SETTINGS).get("tokenizer_class") or config.get("tokenizer_class")
    found = name and getattr(transformers, name.removesuffix("Fast"), None)
    if not found:  # only then, since this imports torch
        from transformers.models.auto import tokenization_auto as auto

        name = name or auto.TOKENIZER_MAPPING_NAMES.get(config.get("model_type", ""))
        found = name and auto.tokenizer_class_from_name(name.removesuffix("Fast"))
    is_fast = isinstance(found, type) and issubclass(found, transformers.PreTrainedTokenizerFast)
    return found if is_fast else None


def _from_file(folder: Path) -> Any:
    """The tokenizer in `tokenizer.json`. Its class supplies only what the settings leave unsaid."""
    from transformers import PreTrainedTokenizerFast

    tokenizer = PreTrainedTokenizerFast.from_pretrained(folder)
    if named := _named_class(folder):
        settings, parameters = _read(folder / _SETTINGS), inspect.signature(named).parameters
        for role in _ROLES:
            token = parameters[role].default if role in parameters else None
            is_unsaid = role not in settings and getattr(tokenizer, role) is None
            is_text = isinstance(token, str)
            if is_unsaid and is_text and tokenizer.backend_tokenizer.token_to_id(token) is not None:
                setattr(tokenizer, role, token)
        if "model_input_names" not in settings:  # BERT also reads token_type_ids
            tokenizer.model_input_names = named.model_input_names
    return tokenizer


def load(folder: Path) -> Any:
    """The transformers tokenizer in a model's folder."""
    import transformers

    has_file = (folder / _FILE).is_file()
    if not has_file and (pieces := sorted(folder.glob("*.model"))):
        raise InputError(
            f"{folder} has {pieces[0].name} but no {_FILE}, and a conversion may split text "
            f"differently. Put the model's {_FILE} beside the weights. If it has none, install "
            "sentencepiece, load the tokenizer with transformers, check how it splits a text, and "
            "save it there with save_pretrained."
        )
    require(
        has_file or any((folder / x).is_file() for x in ("vocab.json", "vocab.txt")),
        f"{folder} has no {_FILE}. Save the tokenizer beside the weights.",
    )
    try:
        if has_file:
            return _from_file(folder)
        return transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    except Exception as error:
        raise InputError(f"The tokenizer in {folder} cannot be read: {error}") from None


def encode(tokenizer: Any, texts: list[str], add_special_tokens: bool) -> list[list[int]]:
    """The whole ids of each text, as a loaded tokenizer's own `encode` gives them."""
    if not tokenizer.is_fast:
        return [tokenizer.encode(x, add_special_tokens=add_special_tokens) for x in texts]
    backend = tokenizer.backend_tokenizer
    if backend.padding or backend.truncation:  # which tokenizer.json may ask for
        backend.no_padding()
        backend.no_truncation()
    encoded = backend.encode_batch_fast(texts, add_special_tokens=add_special_tokens)
    return [x.ids for x in encoded]  # without their offsets, which take a third of the time


def embedding_rows(folder: Path) -> int | None:
    """The number of ids that the model in a tokenizer's folder has, if its config says."""
    config = _read(base_folder(folder) / "config.json")
    rows = (config.get("text_config") or config).get("vocab_size")
    return rows if isinstance(rows, int) else None


def listed_stop_ids(folder: Path) -> set[int]:
    """The `eos_token_id`s in the checkpoint's settings. No other generation setting is used."""
    ids: set[int] = set()
    names = ("generation_config.json", "config.json")
    for settings in (_read(x / name) for x in (folder, base_folder(folder)) for name in names):
        for part in (settings, settings.get("text_config") or {}):
            if (listed := part.get("eos_token_id")) is not None:
                ids.update(listed if isinstance(listed, list) else [listed])
    return ids


def relabel(copy: Path, tokenizer: Any) -> None:
    """Make `AutoTokenizer` read `copy`, which holds the files of `tokenizer`, as `load` does."""
    settings = _read(copy / _SETTINGS)
    if not (copy / _FILE).is_file() or settings.get("tokenizer_class") in _AS_IN_THE_FILE:
        return
    settings.pop("auto_map", None)  # the code that it names is not copied
    tokens = {role: token for role in _ROLES if (token := getattr(tokenizer, role))}
    settings = tokens | {"model_input_names": tokenizer.model_input_names} | settings
    settings["tokenizer_class"] = _AS_IN_THE_FILE[0]
    (copy / _SETTINGS).write_text(json.dumps(settings, indent=2) + "\n", encoding="utf-8")
