"""Rewards for a translation into the row's `language`, an ISO 639-1 code."""

import functools
import re
from collections.abc import Callable, Sequence
from typing import Any

from jaxrl_llm.errors import require
from jaxrl_llm.rewards import _extras
from jaxrl_llm.rewards._reading import reply
from jaxrl_llm.rewards.calling import ignore

_TOKENISERS = {"ja": "ja-mecab", "ko": "char", "th": "char", "zh": "zh"}
_TOP_ZIPF = 8  # the commonest words of a language reach nearly this


def _code(language: Any) -> str:
    code = re.split("[-_]", str(language).lower())[0]
    require(len(code) == 2, f"language must be a two-letter code such as de, not {language!r}.")
    return code


@functools.lru_cache(maxsize=4096)
def _is_wrong(text: str, code: str) -> bool:
    # Longer codes include dialects, such as Wu, which takes a twentieth of Mandarin sentences.
    ranked = [x for x, _ in _extras.load("py3langid", "translation").rank(text) if len(x) == 2]
    require(code in ranked, f"The language {code!r} cannot be identified. Check the code.")
    return not any(map(str.isalpha, text)) or ranked[0] != code


@functools.cache
def _bleu(code: str) -> Any:
    sacrebleu = _extras.load("sacrebleu", "translation")
    return sacrebleu.BLEU(tokenize=_TOKENISERS.get(code, "13a"), effective_order=True)


def _commonness(text: str, code: str) -> float:
    wordfreq = _extras.load("wordfreq", "translation")
    known = wordfreq.available_languages()
    require(code in known, f"It knows {', '.join(sorted(known))}, but not {code!r}.")
    words = set(wordfreq.tokenize(text, code))
    return sum(wordfreq.zipf_frequency(x, code) for x in sorted(words)) / max(1, len(words))


def wrong_language(
    prompts: Sequence[Any],
    completions: Sequence[Any],
    language: Sequence[str],
    *,
    log_metric: Callable[[str, float], None] = ignore,
    **_: Any,
) -> list[float]:
    """A monitor: 1 if the reply is not in `language`. Its mean is logged under its name."""
    pairs = zip(completions, language, strict=True)
    wrong = [float(_is_wrong(reply(text), _code(code))) for text, code in pairs]
    log_metric("wrong_language", sum(wrong) / max(1, len(wrong)))
    return wrong


def bleu(
    prompts: Sequence[Any],
    completions: Sequence[Any],
    reference: Sequence[str | None],
    language: Sequence[str],
    **columns: Any,
) -> list[float | None]:
    """The reply's sentence BLEU against `reference`, from 0 to 1."""
    wrong_language(prompts, completions, language, **columns)
    return [
        _bleu(_code(code)).sentence_score(reply(text), [wanted]).score / 100 if wanted else None
        for text, wanted, code in zip(completions, reference, language, strict=True)
    ]


def readability(
    prompts: Sequence[Any], completions: Sequence[Any], language: Sequence[str], **columns: Any
) -> list[float]:
    """How common the reply's distinct words are in `language`, from 0 to 1."""
    wrong_language(prompts, completions, language, **columns)
    pairs = zip(completions, language, strict=True)
    return [_commonness(reply(text), _code(code)) / _TOP_ZIPF for text, code in pairs]
