"""How answers are written: one spelling for each thing, and the parts of a list or an equation."""

import re
import string
import unicodedata

UPRIGHT = "§"  # stands before a word that was in \text{...}, and so is no product of variables
FUNCTIONS = r"(?:arc)?(?:sin|cos|tan)h?|cot|csc|sec(?=[ ]?[(a-z\\])|log|ln|exp|sqrt|pi"
SCALES = {
    **{"dozen": 12, "hundred": 100, "thousand": 10**3, "lakh": 10**5, "million": 10**6},
    **{"crore": 10**7, "billion": 10**9, "trillion": 10**12, "quadrillion": 10**15},
}
# After a number, these words change its value or take it back, and so are not units.
MODIFIERS = (
    rf"(?:(?:{'|'.join(SCALES)}|half|halves|third|fourth|fifth|sixth|eighth|tenth)(?:th)?s?"
    r"|squared|cubed|factorial|percent|per cent|to the power|plus|minus|[ap]\.?m)\b|[百千万亿]"
)

_TEXT = re.compile(r"\\(?:text(?:bf|it|rm|sf|tt|normal)?|mbox|mathrm)\s*\{([^{}]*)\}")
_ARGUMENT = r"\s*(\{(?:[^{}]|\{(?:[^{}]|\{[^{}]*\})*\})*\}|\\[a-zA-Z]+|\w)"
_SYMBOLS = {
    **{"π": r"\pi ", "∞": r"\infty ", "±": r"\pm ", "≈": r"\approx ", "∈": r"\in ", "÷": "/"},
    **{"≤": "<=", "≥": ">=", "≠": r"\ne ", "°": r"^\circ ", "²": "^2", "³": "^3", "·": r"\cdot "},
    **{"½": " 1/2", "¼": " 1/4", "¾": " 3/4", "\N{UNION}": r"\cup ", "\N{MINUS SIGN}": "-"},
    **{"\N{MULTIPLICATION SIGN}": r"\times ", "\N{EN DASH}": "-", "~": " "},
}
_SPELLINGS = {
    # Layout
    r"(?<!\\)\\\\(?=[dt]?frac|sqrt|pi|text|times|cdot|left|right|begin|end|infty)": r"\\",
    r"\\\\": r" \\cr ",
    r"(?<=\d)(?:,\\!|\{,\})\s*(?=\d{3}(?!\d))": "",
    r"\\(?:left|right|[bB]igg?[lr]?|displaystyle|rm|bf)(?![a-zA-Z])|\\!|\\[][()]": "",
    r"\\?[$€£¥₹]|\\(?:euro|pounds)\b|\\phantom(?:\{[^{}]*\}|\s*-)": "",
    r"\\(?:math(?:bf|it|sf)|boldsymbol|bm|underline)\s*\{([^{}]*)\}": r" \1",
    r"(?:\\[,;: ]|\\q?quad|\s)+": " ",
    r"^[ =]*(?:\\approx)? *|(?<![ .,])[ .,]+$": "",
    r"^\{([^{}]*)\}$": r"\1",
    # Numbers
    r"\\[dtc]frac": r"\\frac",
    rf"\\frac{_ARGUMENT}{_ARGUMENT}": lambda m: rf"\frac{_braced(m[1])}{_braced(m[2])}",
    r"(?<![\d.^_] )(?<![\d.^_])\d{1,3}(?: \d{3})+(?![\d/])": lambda m: m[0].replace(" ", ""),
    rf" ?(?:\\?%|{UPRIGHT}?\bper ?{UPRIGHT}?cent\b)": "%",
    r"\^ ?\{ ?\\circ ?\}|\^ \\circ|\\degree": r"^\\circ ",
    rf"\^\{{ ?({UPRIGHT}?(?:st|nd|rd|th))\}}": r"\1",
    r"^(?:negative|minus) ": "-",
    r"(?<=\d) x (?=\d)": r" \\times ",
    # Maths in plain text
    "[\u03b1-\u03c9]": lambda m: _greek(m[0]),
    r"\*\*": "^",
    rf"(?<![\\a-zA-Z]){UPRIGHT}?({FUNCTIONS})(?![a-zA-Z])": r"\\\1",
    rf"(?<![\\a-zA-Z]){UPRIGHT}?(?:infinity|inf)\b": r"\\infty",
    r"(?:\\sqrt|√) ?\(((?:[^()]|\([^()]*\))*)\)": r"\\sqrt{\1}",
    r"(?:\\sqrt|√) ?([\d.]+|[a-z]|\\pi)": r"\\sqrt{\1}",
    r"\^ ?(?:\(([^()]*)\)|(-[\d.]+))": r"^{\1\2}",
    r"\\(sin|cos|tan)\^\{-1\}": r"\\arc\1",
    # Relations, sets and vectors
    r"\\le(?:q|qslant)?(?![a-zA-Z])": "<=",
    r"\\ge(?:q|qslant)?(?![a-zA-Z])": ">=",
    r"\\lt\b": "<",
    r"\\gt\b": ">",
    r"\\mathbb\{R\} ?(?:\\setminus|\\backslash|-) ?\\\{([^,]*?)\\\}": (
        r"(-\\infty, \1) \\cup (\1, \\infty)"
    ),
    r"^([a-z]) ?\\neq? ?([^,]+)$": r"\1 < \2, \1 > \2",
    r"\\mathbb\{R\}": r"(-\\infty, \\infty)",
    r"\\(?:emptyset|varnothing)": r"\\{\\}",
    r"\\langle(.*?)\\rangle": r"(\1)",
    r"[(\[]? ?\\begin\{(?:[pb]?matrix\}|array\}\{\w*\})(.*?)\\end\{\w+\}(?: ?[)\]]$)?": (
        lambda m: _rows(m[1])
    ),
    r" +": " ",
}
_THOUSANDS = r"(?<![\d.,])[1-9]\d{0,2}(?:,\d{3})+(?!\d|,\S)"
_SEPARATOR = r"(?:[,;] ?)?\b(?:and|or)\b|[,;]|\\cup"
_OPTION = re.compile(
    rf"""
    [ {UPRIGHT}]* (?i:(?:option|choice|letter)[ {UPRIGHT}]+)?
    (?: [(\[]? [ {UPRIGHT}]* (?P<bracketed>[A-Za-e]) [ ]? [)\]] [.:]?  # (B) or B)
    | (?P<alone>[A-Za-e]) $
    | (?P<leading>[A-Z])  # B. 12, B: 12, B, 12, B - a cat, B (12) or B is correct
      (?: [.:] | ,(?=[ ]\d) | [ ]-(?=[ {UPRIGHT}]+[a-zA-Z]{{3}})
      | (?=[ ]\(|[ ]is[ ](?:the[ ])?(?:correct|right|best)) )
    )
    (?: [ ]+ | $ | (?=[\d\\-]) ) (?![-+*/=^][ ]) (?P<rest>.*)
    """,
    re.VERBOSE,
)
_ANOTHER_OPTION = re.compile(
    r"(?<![\w(])\(?[A-J](?:\)|[.:] )|\b(?i:or|maybe|perhaps|possibly|option|choice) [A-J]\b"
    r"|^\W*(?:and )?[A-J](?:\W+[A-J])*\W*$|^(?:is )?(?:not|wrong|incorrect)\W*$"
)
_DATE = re.compile(r"\d{4}([-/])\d\d?\1\d\d?|\d\d?([-/])\d\d?\2\d{4}")
_UNIT_WORD = rf"""
    {UPRIGHT}[a-zA-Z]+
    | (?:[cmkn]m|[mk]gs?|m[lLs]|ft|in|yd|mi|lbs?|oz|mph|hrs?|min|sq|[kMG]?Hz|st|nd|rd|th)\b
    | (?<=[ ]) (?!abc) (?=[a-zA-Z]*[aeiou]) [a-zA-Z]{{3,}}
    | (?<=\d) (?!abc) [a-z]{{4,}}
    | (?<=\\circ) [ ]?[CF]\b
    | [^\x00-\u2e7f]+  # Chinese, Japanese or Korean
"""
_UNIT_LETTER = r"[mg]\b | (?<=[ /])(?:[shlLKNJWVA]|[A-Z]{3,}s?)\b | \\mu | \\Omega"


def _unit_pattern(word: str) -> re.Pattern[str]:
    """Such words at the end of a quantity, which may be multiplied, divided and have powers."""
    power = r"(?:\^(?:\d|\{-?\d\}))?"
    return re.compile(
        rf"""
        (?<=[^-+*/=,({{\\ {UPRIGHT}]) (?<![a-zA-Z](?=[a-zA-Z]))  # after no operator, in no word
        [ ]? (?:\\frac)? [ {{(]* (?:{word})
        (?> (?: {power} (?: [ ./{{}}()] | \\cdot | {word} | (?<=[ /])(?:of|an?|s|h)\b ) )* )
        {power} $
        """,
        re.VERBOSE,
    )


_UNIT, _UNIT_OR_LETTER = map(_unit_pattern, (_UNIT_WORD, f"{_UNIT_WORD} | {_UNIT_LETTER}"))


def _braced(argument: str) -> str:
    return argument if argument.startswith("{") else f"{{{argument}}}"


def _greek(letter: str) -> str:
    name = unicodedata.name(letter).split()[-1].lower().replace("lamda", "lambda")
    return rf"\{name} "


def _rows(matrix: str) -> str:
    """A matrix as a tuple of its rows, and a column vector as a tuple."""
    rows = [row for row in matrix.split(r"\cr") if row.strip()]
    return "(" + ", ".join(f"({x.replace('&', ', ')})" if "&" in x else x for x in rows) + ")"


def _upright(text: re.Match[str]) -> str:
    return " " + re.sub(r"(?<![\\\w])(?!(?:and|or|i|e)\b)(?=[a-zA-Z])", UPRIGHT, text[1])


def respelled(text: str) -> str:
    """The text with one spelling for what LaTeX and plain text can write in several ways."""
    text = unicodedata.normalize("NFKC", text.translate(str.maketrans(_SYMBOLS)))
    text = _TEXT.sub(_upright, text)
    for pattern, replacement in _SPELLINGS.items():
        text = re.sub(pattern, replacement, text)  # type: ignore[call-overload]
    return text.strip()


def squashed(text: str) -> str:
    """The text without spaces, unless between digits, or braces around a single character."""
    text = re.sub(rf"{UPRIGHT}|(?<!\d) | (?!\d)", "", text)
    return re.sub(r"(?<=[_^])\{(\w|\\[a-zA-Z]+)\}", r"\1", text)


def _is_word(letters: str) -> bool:
    """Whether letters spell a word, as no and cat do, or a product, as ab, abc and mgh do."""
    if len(letters.lstrip(UPRIGHT)) < 2 or letters in ("and", "or"):
        return False
    if not letters.isascii():  # upright, or in another script
        return True
    if len(letters) == 2:
        return bool(re.search("[eio]", letters.lower()))
    has_vowel = bool(re.search("[aeiou]", letters.lower()))
    return letters.isupper() or (has_vowel and letters not in string.ascii_lowercase)


def is_text(text: str) -> bool:
    """Whether respelled text is words or a date, and not maths."""
    is_plain = re.fullmatch(rf"{UPRIGHT}?[^\W\d](?:[^\W_]|[ {UPRIGHT}.,'!?]|-(?=\D\D))*", text)
    has_word = any(map(_is_word, re.findall(rf"{UPRIGHT}?[^\W\d_]+", text)))
    return bool((is_plain and has_word) or _DATE.fullmatch(text))


def words(text: str) -> str:
    """Text as it is compared: without case, spaces, punctuation, "and" or leading zeros."""
    found = re.findall(r"-?(?:\d+\.)?\d+|[^\W\d_]+", re.sub(r"(?<=\w)-", " ", text.casefold()))
    return "".join(f"{x.lstrip('0')} " if x[-1].isdigit() else x for x in found if x != "and")


def option(text: str) -> tuple[str, str]:
    """The one option letter that opens respelled text, if there is one, and what follows it."""
    found = _OPTION.fullmatch(text)
    if not found or _ANOTHER_OPTION.search(found["rest"].replace(UPRIGHT, "")):
        return "", text
    return (found["bracketed"] or found["alone"] or found["leading"]).upper(), found["rest"]


def _outermost(text: str) -> str:
    """The text with whatever is inside brackets or braces blanked, for patterns to search."""
    depth, kept = 0, []
    for character in text:
        depth -= character in ")]}"
        kept.append("\0" if depth > 0 else character)
        depth += character in "([{"
    return "".join(kept)


def split(text: str, separator: str, unless_in: str = "(?!)") -> list[str]:
    """The parts between the separators that are outside all brackets and all of `unless_in`."""
    visible = re.sub(unless_in, lambda found: "\0" * len(found[0]), _outermost(text))
    cuts = [0, *(x for found in re.finditer(separator, visible) for x in found.span()), len(text)]
    return [text[start:end].strip() for start, end in zip(cuts[::2], cuts[1::2], strict=True)]


def entries(text: str) -> list[str]:
    r"""The entries of a list, a set or a union. One with \pm is two."""
    parts = split(text, _SEPARATOR, unless_in=_THOUSANDS)
    if len(parts) > 1:
        return [entry for part in parts for entry in entries(part)]
    if is_set := re.fullmatch(r"([^=\0]*(?:=|\\in) ?)?\\\{(\0+)\}", _outermost(text)):
        name, inside = is_set[1] or "", text[is_set.start(2) : -2].strip()
        if inside:
            return [name + entry for entry in entries(inside.replace(",", ", "))]
    if r"\pm" not in text:
        return [text]
    plus = text.replace(r"\pm", "+", 1).replace(r"\mp", "-")
    minus = text.replace(r"\pm", "-", 1).replace(r"\mp", "+")
    return entries(plus) + entries(minus)


def ordered(text: str) -> tuple[str, list[str]]:
    """The brackets and parts of a tuple or an interval, or ":" and those of a ratio or a time."""
    if re.fullmatch(r"[(\[]\0+[)\]]", _outermost(text)):
        parts = split(text[1:-1], "[,;]", unless_in=_THOUSANDS if ", " in text else "(?!)")
        if len(parts) > 1:
            is_interval = len(parts) == 2
            return text[0] + text[-1] if is_interval else "()", parts
    parts = split(text, ":")
    return (":", parts) if len(parts) > 1 else ("", [text])


def is_name(text: str) -> bool:
    r"""Whether this can name a result, as x, AB, k_1, f(2), (x, y) and \sin\theta can."""
    text = re.sub(r"_(?:\{[^{}]*\}|\w)|(?<=[a-zA-Z'])(?:\^\{-1\})?\([^()]*\)", "", text)
    is_constant = re.fullmatch(r"\\pi|\\infty|e|i", text.strip())
    return bool(
        re.search(r"[^\W\d]", text) and not re.search(r"[-+^<>=\d]", text) and not is_constant
    )


def has_variables(text: str) -> bool:
    return bool(re.search(r"[a-df-hj-zA-Z]", re.sub(r"\\[a-zA-Z]+", "", without_unit(text))))


def without_unit(text: str, letters: bool = False) -> str:
    """A quantity without its unit. With `letters`, a lone m, s or N is a unit and no variable."""
    found = (_UNIT_OR_LETTER if letters else _UNIT).search(text)
    if found and not re.match(rf"[ {UPRIGHT}]*(?:{MODIFIERS}|(?:but|not|maybe)\b)", found[0]):
        quantity = text[: found.start()].strip()
        if not is_text(quantity) and quantity.count("{") == quantity.count("}"):
            text = quantity
    if not re.search(r"\\(?:sin|cos|tan|cot|sec|csc)", text):
        text = text.replace(r"^\circ", "")
    return text.strip()
