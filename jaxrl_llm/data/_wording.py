"""Find the texts that word one question, with or without an instruction around it.

Whitespace is ignored. Two texts then word the same question in any of three ways:

- They are equal, in any letter case, once their instructions are taken off. An instruction is a
  sentence at the start or the end of a text that other texts have too, around other questions.
- They have one gold answer, and differ only in sentences at their ends that hold no maths and ask
  nothing. This finds an instruction that too few texts have to show what it is.
- One stands whole inside the other, and what surrounds it does not go on with the question.

Where the wording leaves a doubt, gold answers that differ settle it.

A sentence counts as an instruction once it recurs around three or more other questions. `What is
1+1` is not `What is 1+12` or `What is 1+1 squared`, and a phrase such as `Why?` matches only
itself.
"""

import array
import bisect
import collections
import itertools
import re
from collections.abc import Collection, Iterable, Iterator
from typing import NamedTuple

_LONG = 50  # characters, from which a text is not inside another by chance
COMMON = 10  # texts, beyond which words that they all have may be a stock phrase

_NUMBERS_APART = re.compile(r"\d(?=\s+\d)")
# Each of these two starts with one set of characters, for which a search is much faster.
_BREAK = re.compile(
    r"""[^A-Za-z\s+*/=^-] (?:
        (?<=[.?!:]) ['")\]$]* \s           # the end of a sentence
      | (?<=[\u3002\uff1f\uff01\uff1a])    # the same in Chinese or Japanese
      | (?<=[\W\d]) \s (?=[A-Z][a-z])      # the start of one
    )""",
    re.VERBOSE,
)
_MARKUP = re.compile(
    r"""[<\["`\u201c\u201d] (?: (?<=<) /?\|?\w+\|?> | (?<=\[) /?[A-Z]+\] | (?<![<\[]) )""",
    re.VERBOSE,
)
_ORDER = re.compile(  # starts a sentence, even after a question with no mark at its end
    r" (?=(?:Answer|Explain|Give|Let's|Output|Please|Put|Reply|Respond|Show|Think|Write)\b)"
)
_DIGITS = re.compile(r"\d+")
_MATHS = re.compile(r"[\d=+*/^$\\<>]")
_WORD = re.compile(r"[\u3040-\u9fff]{1,2}|[^\W\d]+")
_TYPESETTING = re.compile(r"\\(left|right|text|[,!;])|(?<=\\)[dt](?=frac)|[\s${}]|,(?=\d{3})")


class Asked(NamedTuple):
    """A question's text, and its gold answer or else an empty text."""

    text: str
    gold: str = ""


def _sentences(text: str) -> list[list[str]]:
    """The words of each sentence. A mark keeps `1 2` from reading as `12` once they are joined."""
    text = _NUMBERS_APART.sub(lambda found: f"{found[0]} \N{MIDDLE DOT}", text)
    text = _MARKUP.sub(lambda found: f"\n{found[0]}\n", text)
    text = _BREAK.sub(lambda found: f"{found[0]}\n", _ORDER.sub("\n", text))
    return list(filter(None, map(str.split, text.splitlines())))


def squeezed(text: str) -> str:
    """The text in a form that is the same whatever its whitespace."""
    return "".join(map("".join, _sentences(text)))


def plain_gold(gold: str) -> str | float:
    """A gold answer in a form that is the same in most files."""
    gold = _TYPESETTING.sub("", gold).lower()
    return float(gold) if re.fullmatch(r"-?\d+(\.\d+)?", gold) else gold


def _golds_differ(one: Asked, other: Asked, is_long: bool) -> bool:
    """Files may write one answer in two ways, so only two numbers outweigh a long shared text."""
    golds = {plain_gold(one.gold), plain_gold(other.gold)} - {""}
    return len(golds) == 2 and (not is_long or all(isinstance(x, float) for x in golds))


class _TextFinder:
    """Finds those of many texts that start at a given place in another."""

    def __init__(self, texts: Iterable[str]) -> None:
        self._texts = sorted(filter(None, texts))
        self._size = min(12, *map(len, self._texts)) if self._texts else 1
        self._starts = {text[: self._size] for text in self._texts}
        self._within: list[int] = []  # for each text, the longest other with which it starts
        for i, text in enumerate(self._texts):
            self._within.append(self._longest(text, i - 1))

    def _longest(self, text: str, i: int) -> int:
        while i >= 0 and not text.startswith(self._texts[i]):
            i = self._within[i]
        return i

    def find(self, text: str, places: Iterable[int]) -> Iterator[tuple[int, str]]:
        size, starts = self._size, self._starts
        for place in [x for x in places if text[x : x + size] in starts]:
            rest = text[place:]
            i = self._longest(rest, bisect.bisect_right(self._texts, rest) - 1)
            while i >= 0:
                yield place, self._texts[i]
                i = self._within[i]


class _Text:
    """A text without its whitespace, which remembers where its words and sentences were."""

    __slots__ = ("_lengths", "sentences", "whole")

    def __init__(self, text: str) -> None:
        sentences = _sentences(text)
        self.sentences = [*map("".join, sentences)]
        self.whole = "".join(self.sentences)
        self._lengths = array.array("I", [len(word) for words in sentences for word in words])

    def word_edges(self) -> list[int]:
        return [0, *itertools.accumulate(self._lengths)]

    def around(self, start: int, end: int) -> tuple[str, str] | None:
        """The rest of the sentences that a span cuts. None if it cuts a word or a number."""
        edges = [0, *itertools.accumulate(map(len, self.sentences))]
        first, last = max(x for x in edges if x <= start), min(x for x in edges if x >= end)
        after = self.whole[end:last].rstrip(".?")
        if after and end not in self.word_edges():
            return None
        return self.whole[first:start], after


class Wording:
    """Compares questions among `texts`, from all of which it learns what the instructions are."""

    def __init__(self, texts: Iterable[str]) -> None:
        self._texts = {text: _Text(text) for text in set(texts)}
        distinct = {x.whole: x.sentences for x in self._texts.values()}.values()
        self._counts = collections.Counter(itertools.chain.from_iterable(map(set, distinct)))
        # A sentence that recurs with other numbers belongs to the problem.
        recurring = {x: _DIGITS.sub("0", x) for x, count in self._counts.items() if count >= 3}
        forms = collections.Counter(recurring.values())
        self._instructions = {x for x, form in recurring.items() if forms[form] == 1}

    def _rarest(self, text: str) -> int:
        """At most how many texts have all the sentences of this one."""
        return min(map(self._counts.__getitem__, self._texts[text].sentences), default=0)

    def _core(self, text: str) -> str:
        """The text without its whitespace and its instructions."""
        sentences = self._texts[text].sentences
        if self._instructions.isdisjoint(sentences):
            return self._texts[text].whole
        # A question recurs too if it comes with several instructions, but less often than they do.
        usual = 1.5 * self._rarest(text)
        if not self._instructions.issuperset(sentences):
            usual = min(usual, 6)
        own = [
            i
            for i, x in enumerate(sentences)
            if x not in self._instructions or self._counts[x] < usual
        ]
        questions = [i for i, x in enumerate(sentences) if x.endswith(("?", "?$", "\uff1f"))]
        return "".join(sentences[own[0] : max([own[-1], *questions[-1:]]) + 1])

    def _posed(self, asked: Asked) -> tuple[str, str | float] | None:
        """The sentences from the first to the last that hold maths or a question, and the gold."""
        sentences = self._texts[asked.text].sentences if asked.gold else []
        own = [i for i, x in enumerate(sentences) if _MATHS.search(x) or x.endswith("?")]
        posed = "".join(sentences[own[0] : own[-1] + 1]) if own else ""
        is_whole = "?" in posed and _DIGITS.search(posed)
        return (posed.casefold(), plain_gold(asked.gold)) if is_whole else None

    def _is_asked_at(self, inner: Asked, outer: Asked, text: _Text, start: int) -> bool:
        """Whether `inner`, which is found at `start` in `text`, is what `outer` asks there."""
        whole = self._texts[inner.text].whole
        around = text.around(start, start + len(whole))
        if around is None:
            return False
        is_long, has_number = len(self._core(inner.text)) >= _LONG, bool(_DIGITS.search(whole))
        before, after = around
        if is_long and after[:2].istitle():  # a new sentence
            after = ""
        if _MATHS.search(before + after):
            return False
        is_stock = self._rarest(inner.text) > COMMON
        if _golds_differ(inner, outer, is_long):
            return is_long and not (is_stock or before or after)
        if not has_number and (is_stock or len(_WORD.findall(inner.text)) < 3):
            return False
        if whole.isdecimal():
            return False
        if is_long or (inner.gold and outer.gold):
            return True
        if not has_number and _DIGITS.search(text.whole):  # as "Solve for x." beside an equation
            return False
        starts_anew = not before or whole[0].isupper()
        return starts_anew and (not after or (after[0].isupper() and len(after) > 12))

    def inside(
        self, inners: Collection[Asked], outers: Collection[Asked]
    ) -> Iterator[tuple[Asked, Asked]]:
        """Each inner question with each outer text that asks it."""
        if not (inners and outers):
            return
        by_whole = collections.defaultdict(list)
        for inner in inners:
            by_whole[self._texts[inner.text].whole].append(inner)
        finder = _TextFinder(by_whole)
        for outer in outers:
            text = self._texts[outer.text]
            for start, whole in finder.find(text.whole, text.word_edges()):
                for inner in by_whole[whole]:
                    if whole == text.whole or self._is_asked_at(inner, outer, text, start):
                        yield inner, outer

    def same(
        self, some: Collection[Asked], others: Collection[Asked]
    ) -> Iterator[tuple[Asked, Asked]]:
        """The pairs of one of `some` and one of `others` that word the same question."""
        by_core, by_posed = collections.defaultdict(list), collections.defaultdict(list)
        for one in some:
            by_core[self._core(one.text).casefold()].append(one)
            by_posed[self._posed(one)].append(one)
        for other in others:
            if posed := self._posed(other):
                yield from ((one, other) for one in by_posed.get(posed, ()))
            core = self._core(other.text).casefold()
            for one in by_core.get(core, ()):
                if not _golds_differ(one, other, len(core) >= _LONG):
                    yield one, other
        yield from self.inside(some, others)
        yield from ((one, other) for other, one in self.inside(others, some))
