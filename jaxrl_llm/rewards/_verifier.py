"""The script of a worker process: read and compare answers with math-verify.

Only its LaTeX grammar is used, which gives sympy nothing but digits to read. Its reader of plain
expressions would pass text to `eval`.
"""

import dataclasses
import functools
import json
import logging
import re
import resource
import signal
import sys
from decimal import Decimal
from typing import Any

import sympy
from math_verify import LatexExtractionConfig, parse, verify

_DECIMAL = re.compile(r"(-?\d*\.?\d+)(?:[eE]([-+]?\d+)|\\times10\^\{?([-+]?\d+)\}?)?")
_UNIT = re.compile(r"(?:\\(?:text|mbox|math)\w*\{.*\}|\d ?[a-z]{3,}| [a-z]{2,})(?:\^\{?\d\}?)?$")
_BASE = re.compile(r"\d_\{?(\d+)\}?$")
_DATE = re.compile(r"\d{4}([-/])\d\d?\1\d\d?|\d\d?([-/])\d\d?\2\d{4}")
_SPELLINGS = {
    r"\\text\{, *(?:and|or)? *\}": ",",
    r"\\?\$": "",
    r"^\s*(?:\\approx\s*)?|(?<!\\right)[\s.,]+$|\\phantom(?:\{[^{}]*\}|\s*-)": "",
    r"\\frac(\\[a-z]+) ?(\d)": r"\\frac{\1}{\2}",
    r"(?<=\d)i\b": " i",  # 2i and 2 i would be different symbols
    r"^(-?\d*\.?\d+)[eE]\+?(-?\d+)$": r"\1 \\times 10^{\2}",
    r"(?<=\d)(?:\\[,!;]|,\\!|\{,\})\s*(?=\d{3}(?!\d))": "",
    r"(?<![\\a-zA-Z])(pi|sqrt|sin|cos|tan|cot|sec|csc|log|ln)(?![a-zA-Z])": r"\\\1",
    r"\\sqrt\(([^()]*)\)": r"\\sqrt{\1}",
    r"√\(?([\d.]+|[a-z])\)?": r"\\sqrt{\1}",
    "π": r"\\pi ",
    "∞": r"\\infty ",
    "°": r"^\\circ",
    "\N{MINUS SIGN}": "-",
    "\N{MULTIPLICATION SIGN}": r"\\times ",
    r"\s+": " ",
}


@functools.lru_cache(maxsize=4096)
def _read(text: str, numeric: bool = False) -> tuple[Any, str]:
    """An answer's expression, if it has one, and its normalised text."""
    for pattern, replacement in _SPELLINGS.items():
        text = re.sub(pattern, replacement, text)
    # math-verify takes a last c, h, m or t for a unit, which is wrong unless a number is due.
    units = numeric or bool(_UNIT.search(text))
    rules = dataclasses.replace(LatexExtractionConfig().normalization_config, units=units)
    config = [LatexExtractionConfig(boxed_match_priority=0, normalization_config=rules)]
    found = parse(f"\\boxed{{{text}}}", config, extraction_mode="first_match", parsing_timeout=None)
    expression = next((x for x in found if not isinstance(x, str)), None)
    written = next((x for x in found if isinstance(x, str)), "")
    return expression, re.sub(r"(?<![a-zA-Z]) | (?![a-zA-Z])", "", written)


def _is_arithmetic(written: str, whole: bool) -> bool:
    """Whether this is a sum or product of plain numbers, or for a `whole` gold a quotient."""
    signs = re.sub(r"\\(?:times|cdot|div)|÷", "*", written.rpartition("=")[2])
    signs = signs.replace("\\frac", "/")
    pending = re.search(r"[\d)}][-+*]", signs) or (whole and "/" in signs)
    return bool(pending and re.fullmatch(r"[-+*/(){}\d.]+", signs))


def _is_echo(wanted: Any, got: Any, written: str) -> bool:
    """Whether an answer that is in the prompt has yet to be worked into the gold's form."""
    if not isinstance(got, sympy.Expr) or _DECIMAL.fullmatch(written) or "%" in written:
        return False
    if got.args:
        return str(got) != str(wanted)
    # The parser works some operations out, such as binomials and greatest common divisors.
    return bool(got.is_number and re.search(r"[!|]|\\(?!frac|circ|text|pi|infty)[a-z]", written))


def _allowance(gold: str) -> float:
    """How far a number may be from a gold that looks rounded: half of its last digit."""
    if not (match := _DECIMAL.fullmatch(gold)):
        return 0.0
    number, power = Decimal(match[1]), match[2] or match[3]
    _, digits, place = number.as_tuple()
    rounded = len(digits) >= 2 if power else len(digits) >= 3 and number % 1 != 0
    return 0.5 * 10.0 ** (int(place) + int(power or 0)) if rounded else 0.0


def _is_real(x: Any) -> bool:
    plain = isinstance(x, sympy.Expr) and not x.has(sympy.UnevaluatedExpr)  # not a percentage
    return bool(plain and x.is_number and x.is_real)


def _letters(text: str) -> str:
    """The letters of an answer that has nothing else, and is not a list."""
    text = re.sub(r"\\text\w*|[{}.]", "", text).lower()
    return text.replace(" ", "") if re.fullmatch(r"(?:(?! and | or )[a-z ])+", text) else ""


def _is_word(letters: str) -> bool:
    """Whether letters spell a word, as no and cat do, or a product, as ab, abc and mgh do."""
    jumbled = len(letters) > 2 and list(letters) != sorted(letters)
    return len(letters) > 1 and bool(re.search("[aeiou]" if jumbled else "[eio]", letters))


def readable(gold: str) -> bool:
    return _read(gold)[0] is not None


def canonical(answer: str) -> str:
    if _is_word(letters := _letters(answer)):
        return letters
    value, written = _read(answer)
    if not isinstance(value, sympy.Expr) or _is_arithmetic(written, False):
        return written
    exact = value.xreplace({x: sympy.Rational(str(x)) for x in value.atoms(sympy.Float)})
    return str(sympy.latex(exact.doit()))


def equal(gold: str, answer: str, in_prompt: bool, tolerance: float) -> bool:
    if words := re.fullmatch(r"\\text\{\s*([a-zA-Z, ]{2,})\}", gold):
        return re.sub(r"\\text\w*|\W", "", answer).lower() == re.sub("[, ]", "", words[1]).lower()
    if _is_word(_letters(gold)) and _letters(answer):
        return _letters(gold) == _letters(answer)
    if _DATE.fullmatch(gold):
        return re.findall(r"[1-9]\d*", gold) == re.findall(r"[1-9]\d*", answer)
    if len({match[1] for x in (gold, answer) if (match := _BASE.search(x))}) > 1:
        return False  # math-verify drops a number's base
    wanted, wanted_text = _read(gold)
    got, got_text = _read(answer, _is_real(wanted))
    if got is None or wanted_text == got_text:
        return wanted_text == got_text
    if isinstance(wanted, sympy.Number) and _is_arithmetic(got_text, wanted % 1 == 0):
        return False
    if in_prompt and _is_echo(wanted, got, got_text):
        return False
    if _is_real(wanted) and _is_real(got):
        gap, size = abs(wanted.evalf(50) - got.evalf(50)), abs(wanted.evalf())
        if gap < max(_allowance(wanted_text), tolerance * size):
            return True
        if wanted.has(sympy.Float) or got.has(sympy.Float):
            # math-verify rounds to six places, which would make all tiny numbers equal.
            return bool(gap <= (1e-14 if wanted.evalf() % 1 == 0 else 1e-5) * size)
    return bool(verify(wanted, got, allow_set_relation_comp=True, timeout_seconds=None))


def _serve(memory: int) -> None:
    logging.disable()
    if sys.platform == "linux":
        resource.setrlimit(resource.RLIMIT_AS, (memory, memory))
    equal("x + 1", "1 + x + 0", False, 0)  # lazy imports are not charged to the first answer
    print("ready", flush=True)
    for line in sys.stdin:
        seconds, name, *arguments = json.loads(line)
        # With no handler the kernel ends the process, even inside one long multiplication.
        signal.setitimer(signal.ITIMER_PROF, seconds)
        try:
            result = globals()[name](*arguments)
        except MemoryError:
            return
        except Exception:  # sympy raises errors of every kind on nonsense
            result = False
        signal.setitimer(signal.ITIMER_PROF, 0)
        print(json.dumps(result), flush=True)


if __name__ == "__main__":
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # no traceback if the parent has gone
    _serve(int(sys.argv[1]))
