"""What counts as the same problem.

There are two rules:

1. Rows are distinct if they differ in anything that the model, a reward or an environment reads.
   `identity` applies it.
2. A held-out question is never trained on, whatever file, instruction or system message it comes
   with. `SameQuestions` applies it.
"""

import collections
import hashlib
import json
import os
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

from jaxrl_llm import _by_name
from jaxrl_llm.data import conversations, known_columns
from jaxrl_llm.data._wording import COMMON, Asked, Wording, plain_gold, squeezed
from jaxrl_llm.data.cells import fold
from jaxrl_llm.errors import require
from jaxrl_llm.rewards import calling

Row: TypeAlias = Mapping[str, Any]

_TARGETS = ("answer", "completion", "chosen", "rejected", "reference", "rubrics")
_READ_IN_TRAINING = frozenset(f"{side}_finished" for side in known_columns.RESPONSES)
_NOT_DETAILS = ("prompt", "system", *calling.BOOKKEEPING)
_BUILT_IN = os.path.dirname(calling.__file__) + os.sep
_PASSED_ON = ("tolerance", "reference")  # what the built-in rewards read from their `**columns`
_SEVERAL = 3  # two versions of a problem may be a slip in the data, and three are meant
_SPARED = 0.25  # the share of a small source that is held out before larger ones give more


class ColumnsRead(NamedTuple):
    """The `columns` that a task's functions read, or None for all, and whether one is `reset`.

    `by_method` has the folded names of those that the method reads, in any letter case.
    """

    columns: frozenset[str] | None = None
    by_environment: bool = False
    by_method: frozenset[str] = frozenset()

    def has(self, name: str) -> bool:
        return self.columns is None or name in self.columns or fold(str(name)) in self.by_method

    def with_method(self, names: Iterable[str]) -> "ColumnsRead":
        return self._replace(by_method=frozenset(map(fold, names)))


def columns_read(functions: Iterable[Callable[..., Any]], environment: Any = None) -> ColumnsRead:
    """What these rewards and monitors read. A user's `**kwargs` may read any column."""
    if environment is not None:
        return ColumnsRead(None, by_environment=True)
    names = set(_READ_IN_TRAINING)
    for function in filter(callable, functions):
        names.update(_by_name.parameters(function))
        if calling.takes(function, ["any other column"]):
            if not (calling.file_of(function) or "").startswith(_BUILT_IN):
                return ColumnsRead(None)
            names.update(_PASSED_ON)
    return ColumnsRead(frozenset(names))


def _is_label(name: str, value: Any, has_target: bool) -> bool:
    """Whether a column only labels its row: an id, or beside a target a number or a solution."""
    if known_columns.ID.fullmatch(name):
        return True
    is_number = isinstance(value, int | float) or (
        isinstance(value, str) and not value.strip(" .-0123456789")
    )
    return has_target and (is_number or value is None or name == "solution")


def identity(row: Row, read: ColumnsRead) -> bytes:
    """A hash that two rows share if they differ at most in labels that nothing reads."""
    targets = [row.get(name) for name in _TARGETS]
    has_target = any(targets)
    others = {
        name: value
        for name, value in row.items()
        if not (has_target and name in _TARGETS)
        and ((read.has(name) and value is not None) or not _is_label(name, value, has_target))
    }
    content = [targets, others, known_columns.template_options(row)]
    text = json.dumps(content, ensure_ascii=False, sort_keys=True, default=str)
    try:
        return hashlib.blake2b(text.encode(), digest_size=16).digest()
    except UnicodeEncodeError:
        raise conversations.Dropped("half of a Unicode character") from None


def _system_and_text(prompt: Any) -> tuple[str, str]:
    """A prompt's system message, and its other turns without any start of the reply."""
    if isinstance(prompt, str):
        return "", prompt.strip()
    turns = prompt[:-1] if len(prompt) > 1 and prompt[-1]["role"] == "assistant" else prompt
    system = "\n".join(x["content"] for x in turns if x["role"] == "system")
    return system.strip(), "\n".join(x["content"] for x in turns if x["role"] != "system").strip()


class SameQuestions:
    """Tells which of some rows ask the same question. Rows are named by their places in `rows`.

    A question is usually the text of the prompt, as `_wording.py` compares it. But a text such as
    "Solve the puzzle." is generic: it does not say which problem is meant. The question is then in
    the system message, or in the columns that are `read`, which we call the row's details.

    A prompt is generic if it is empty, if all rows share it, if it has three or more gold answers
    (or two, under three or more system messages), or if an environment gets three or more different
    rows for it and no gold.
    """

    def __init__(self, rows: Sequence[Row], read: ColumnsRead) -> None:
        self._rows, self._read = rows, read
        parts = [_system_and_text(row["prompt"]) for row in rows]
        self._systems = [system for system, _ in parts]
        golds = [x if isinstance(x := row.get("answer"), str | int | float) else "" for row in rows]
        self._asked = [Asked(text, str(x)) for (_, text), x in zip(parts, golds, strict=True)]
        self._details: dict[int, str] = {}
        by_text = collections.defaultdict(list)
        for i, asked in enumerate(self._asked):
            by_text[asked.text].append(i)
        for text, places in by_text.items():
            is_all = len(by_text) == 1 or not text
            if is_all or len(places) >= _SEVERAL:
                self._tell_apart(places, is_all)

        # A system message that few questions come with may hold a question itself.
        pairs = collections.Counter(system for system, _ in set(parts))
        self._own_systems = {
            system for system, count in pairs.items() if system and count <= COMMON
        }
        self._wording = Wording([*(x.text for x in self._asked), *self._own_systems])

    def _details_of(self, i: int) -> str:
        details = {
            str(name): value if isinstance(value, dict | list) else str(value)  # 7 is also "7"
            for name, value in self._rows[i].items()
            if self._read.has(name) and name not in _NOT_DETAILS and value is not None
        }
        return json.dumps(details, sort_keys=True, default=str)

    def _tell_apart(self, places: list[int], is_all: bool) -> None:
        """Find what the rows with one text ask, if it is generic.

        It is generic if it `is_all` that the task says, if it has several gold answers, or if it
        has none and an environment gets several problems with it. Under several system messages,
        which may hold the facts that it asks about, two golds such as yes and no are enough.
        """
        text = self._asked[places[0]].text
        golds = {*map(plain_gold, {self._asked[i].gold for i in places})} - {""}
        systems = len({self._systems[i] for i in places})
        is_generic = is_all or len(golds) >= (2 if systems >= _SEVERAL else _SEVERAL)
        is_played = self._read.by_environment and not (text and len(golds) == 1)
        if not (is_generic or is_played):
            return
        details = {i: self._details_of(i) for i in places}
        problems = len({*details.values()})
        if not (is_generic or problems >= max(_SEVERAL, systems + 1)):
            return
        if systems >= _SEVERAL and systems > problems:
            for i in places:
                self._asked[i] = self._asked[i]._replace(text=f"{self._systems[i]}\n{text}")
        elif problems > 1:
            self._details |= details
        elif is_played:  # each row gets a seed of its own, unless it has one
            has_seed = self._rows[places[0]].get("seed") is not None
            self._details |= details if has_seed else {i: str(i) for i in places}

    def _by_question(self, places: Iterable[int]) -> dict[Asked, list[int]]:
        found = collections.defaultdict(list)
        for i in places:
            if i not in self._details:
                found[self._asked[i]].append(i)
        return found

    def _by_system(self, places: Iterable[int]) -> dict[Asked, list[int]]:
        found = collections.defaultdict(list)
        for i in places:
            if self._systems[i] in self._own_systems:
                found[Asked(self._systems[i], self._asked[i].gold)].append(i)
        return found

    def _by_details(self, places: Iterable[int]) -> dict[tuple[str, str], list[int]]:
        found = collections.defaultdict(list)
        for i in filter(self._details.__contains__, places):
            found[squeezed(self._asked[i].text), self._details[i]].append(i)
        return found

    def _same(
        self, some: Collection[int], others: Collection[int]
    ) -> Iterator[tuple[list[int], list[int]]]:
        """Pairs of rows among `some` and rows among `others` that ask the same question."""
        generic, other_generic = self._by_details(some), self._by_details(others)
        yield from ((x, other_generic[key]) for key, x in generic.items() if key in other_generic)
        own, other = self._by_question(some), self._by_question(others)
        yield from ((own[a], other[b]) for a, b in self._wording.same(own, other))
        systems, other_systems = self._by_system(some), self._by_system(others)
        yield from ((own[a], other_systems[b]) for a, b in self._wording.inside(own, other_systems))
        yield from ((systems[b], other[a]) for a, b in self._wording.inside(other, systems))

    def shared(self, some: Collection[int], others: Collection[int]) -> tuple[set[int], set[int]]:
        """Those of `some`, and those of `others`, whose question the other side asks too."""
        own, other = set[int](), set[int]()
        for a, b in self._same(some, others):
            own.update(a)
            other.update(b)
        return own, other

    def _hash(self, i: int) -> str:
        prompt = self._rows[i]["prompt"]
        if i in self._details:
            prompt = f"{self._asked[i].text}\n{self._details[i]}"
        return conversations.problem_id(prompt)

    def _firsts(self, places: list[int]) -> list[int]:
        """Those of `places` whose question no earlier one asks."""
        rank = {place: n for n, place in enumerate(places)}
        repeats = set[int]()
        for a, b in self._same(places, places):
            repeats.update({*a, *b} - {min(*a, *b, key=rank.__getitem__)})
        return [i for i in places if i not in repeats]

    def choose(self, count: int, sources: Sequence[str] = ()) -> set[int]:
        """All the rows of the `count` questions whose prompts have the smallest hashes.

        Adding or removing other rows therefore barely changes the choice. If each row's source is
        given, the `sources` take turns to give their next question.
        """
        hashes = [*map(self._hash, range(len(self._rows)))]
        ordered = sorted(range(len(hashes)), key=hashes.__getitem__)
        if sources:
            ordered.sort(key=_turns(hashes, sources).__getitem__)
        size, firsts = 0, list[int]()
        while size < len(ordered) and (count < 1 or len(firsts) <= count):
            size = 2 * max(size, count, 1)
            firsts = self._firsts(ordered[:size])
        require(
            0 < count < len(firsts),
            f"Cannot hold out {count} of {len(firsts)} questions. Leave some on each side.",
        )
        end = ordered.index(firsts[count])
        chosen = added = set(ordered[:end])
        while added:  # a row that joins them may in turn share its question with another
            added = self.shared(added, [i for i in range(len(hashes)) if i not in chosen])[1]
            chosen = chosen | added
        return chosen


def _turns(hashes: Sequence[str], sources: Sequence[str]) -> list[tuple[float, int]]:
    """When each row's turn comes to be held out.

    The sources give equally many questions, so that their scores are equally precise. One that has
    given a quarter of its own waits for the others to do so, and its last question comes last.
    """
    by_source = collections.defaultdict(set)
    for source, each in zip(sources, hashes, strict=True):
        by_source[source].add(each)
    turns = {}
    for source, own in by_source.items():
        for rank, each in enumerate(sorted(own)):
            given = 0 if rank == 0 and len(own) > 1 else (rank + 1) / len(own)
            turns[source, each] = max(given, _SPARED), rank
    return [turns[pair] for pair in zip(sources, hashes, strict=True)]


def overlap(
    rows: Sequence[Row], held_out: Sequence[Row], read: ColumnsRead
) -> tuple[set[int], int]:
    """The places of the `rows` that ask a held-out question, and how many of those are asked."""
    size = len(rows)
    questions = SameQuestions([*rows, *held_out], read)
    held, trained = questions.shared(range(size, size + len(held_out)), range(size))
    return trained, len(held)
