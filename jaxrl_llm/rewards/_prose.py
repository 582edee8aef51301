"""Find the formulas in sentences, each of them whole."""

import itertools
import re

from jaxrl_llm.rewards._verifier.notation import FUNCTIONS, MODIFIERS

_DELIMITED = re.compile(
    r"""
    \$\$ [^$]+ \$\$
    | \\\[ (?:(?!\\\[)[\s\S])+? \\\]
    | \\\( (?:(?!\\\().)+? \\\)
    | (?<![\\\d]) \$ (?: (?=\S)[^$\n]*[^$\s] | [ ][^$\n]+[ ] ) \$ (?!\d)  # not two prices
    | \\begin\{ (?:(?!\\begin)[\s\S])+? \\end\{[\w*]+\}
    | (?<=[\w^}\]]) \{ [^{}\n]* \}
    """,
    re.VERBOSE,
)
_SHORT_WORDS = "am|an|as|at|be|by|do|go|he|if|in|is|it|me|my|no|of|on|or|so|to|up|us|we"
_WORD = rf"""
    (?<![\\a-zA-Z\d^_]) (?!(?:{FUNCTIONS}|abcd?|inf|infinity)\b)
    (?: (?=[a-zA-Z]*[aeiouAEIOU]) [a-zA-Z]{{3,}}+ | (?i:{_SHORT_WORDS}) | [aAI](?=[ ]\$?\w|') )
    (?![a-zA-Z^]) (?:'[a-z]+)?
    | [^\x00-\u03ff\u2000-\u25ff\uff00-\uff5e]+  # neither Latin, Greek nor a symbol
"""
_PROSE = re.compile(
    rf"""
    (?:{_WORD}) (?> (?:[ ,'"-]*+ (?:{_WORD}))* )  # before 3.11.5, (...)*+ matches wrongly
    | (?<=\S):[ ] | [\u2014"]
    | [ ]\( (?=[^()]{{0,40}}? (?:{_WORD}))  # a remark opens
    """,
    re.VERBOSE,
)
_HEDGES = r"(?i:or|maybe|perhaps|possibly|alternatively|(?:could|might|may)(?: also)? be)\b"
_SENTENCE_END = re.compile(rf"(?:\n|(?<=[.?])(?<![ap]\.m\.) |(?<=[a-z]!) )(?!\s{{0,4}}{_HEDGES})")
_EMPHASIS = re.compile(r"(?<![\w)}])\*\*+|\*\*+(?![\w({]|-\d)|__+|`")
# Words that belong to the formulas around them: between two, before one and after one.
_BETWEEN = re.compile(
    r"(?:\w+ )?(?:and|plus|minus|times|(?:divided|multiplied) by)|over|to|(?:out )?of|mod|root"
    r"|hours?|feet"
)
_BEFORE = re.compile(
    r"(?:\b(?:not|than|under|at least|at most|negative|minus|twice|(?:root|half) of)|n't)"
    r"(?: be| equal to)?$"
)
_AFTER = re.compile(rf"(?:{MODIFIERS}|and a \w+|or (?:more|less|fewer)\b)(?: (?:{MODIFIERS}))*")


def _hidden(text: str) -> str:
    """Replace delimited maths with as many zeros, so that searches for words pass over it."""
    return _DELIMITED.sub(lambda found: "0" * len(found[0]), text)


def _inline(maths: re.Match[str]) -> str:
    """Delimited maths with its full stop outside it, and aligned working cut to its last line."""
    text = maths[0]
    if aligned := re.search(r"\\begin\{(?:align|eqnarray|equation)\w*\*?\}((?s:.*))\\end", text):
        lines = aligned[1].strip().removesuffix(r"\\").split(r"\\")
        text = f"${lines[-1].replace('&', '').strip()}$"
    text = re.sub(r"(?<!\\)([.,])\s*(\$+|\\[])])$", r"\2\1 ", text)
    return text.replace("\n", " ")


def sentences(text: str) -> list[str]:
    """The sentences and lines, without Markdown's emphasis. "Or 9." joins the one before it."""
    text = _DELIMITED.sub(_inline, _EMPHASIS.sub("", text))
    ends = [0, *(found.end() for found in _SENTENCE_END.finditer(_hidden(text))), len(text)]
    found = (text[start:end].lstrip(" \n\t*_") for start, end in itertools.pairwise(ends))
    return [sentence for x in found if (sentence := x.rstrip(" \n\t.*_"))]


def has_words(sentence: str) -> bool:
    return bool(_PROSE.search(_hidden(sentence)))


def _trimmed(formula: str) -> str:
    """Without the punctuation of the sentence around it."""
    formula = re.sub(r"^(?:[-=]>|[\s,:;!?)=*_#]|- |\.(?!\d))+", "", formula).rstrip(
        " \n,.:;!?(-*_/"
    )
    opened = sum(map(formula.count, "([{")) - sum(map(formula.count, ")]}"))
    if opened < 0:
        return re.sub(r"[)}]$", "", formula)
    return formula.removeprefix("(") if opened else formula


def _formulas(sentence: str) -> list[tuple[str, str]]:
    """Each formula, with the words between it and the one before."""
    found: list[tuple[str, str]] = []
    start, words = 0, ""
    gaps = [gap.span() for gap in _PROSE.finditer(_hidden(sentence))]
    for end, following in [*gaps, (len(sentence), len(sentence))]:
        piece, after = sentence[start:end], sentence[end:following]
        start = following
        if not re.search(r"[\d\\$^π∞]|\bpi\b|[a-z] ?[+=<>]", piece):
            words += piece + after
            continue
        if not _BETWEEN.fullmatch(after) and (suffix := _AFTER.match(after)):
            piece, after = piece + suffix[0], after[suffix.end() :]
        if found and (_BETWEEN.fullmatch(words) or re.match(r" [-+*/=x] ", piece)):
            earlier_words, earlier = found.pop()
            words, piece = earlier_words, earlier + words + piece
        elif prefix := _BEFORE.search(words[-30:]):
            piece = prefix[0] + piece
        found.append((words, piece))
        words = after
    return [(words, formula) for words, piece in found if (formula := _trimmed(piece))]


def formulas(sentence: str) -> list[str]:
    """What stands between a sentence's words, if it has a number or is marked as maths."""
    return [formula for _, formula in _formulas(sentence)]


def _without_working(formula: str) -> str:
    """What follows the last equals sign, unless that would cut an equation or a list in two."""
    working, equals, result = formula.rpartition("=")
    if not equals or working.endswith(("<", ">")) or working.count("{") > working.count("}"):
        return formula
    last_step = working.rpartition("=")[2]
    has_variable = re.search(r"(?<![\\a-zA-Z])(?!x ?[$.]?\d)[a-zA-Z](?![a-zA-Z])", last_step)
    return formula if has_variable or ", " in last_step else result.strip()


def stated(sentence: str, first: bool) -> str:
    """Return a sentence's first or last formula, or an empty string if it has none.

    Alternatives that the sentence hedges with, as in "3 or 4", are included, joined by commas.
    """
    pairs = _formulas(sentence)
    found = [_without_working(formula) for _, formula in pairs]
    is_offered = [bool(re.search(rf"\b{_HEDGES}", words)) for words, _ in pairs[1:]]
    if first and "=" not in sentence:
        return ", ".join(found if any(is_offered) else found[:1])
    count = 1 + len([*itertools.takewhile(bool, reversed(is_offered))])
    return ", ".join(found[-count:])
