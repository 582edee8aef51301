"""Which edits to a user's code are noticed, and what the record of it leaves out."""

import pytest

from jaxrl_llm import _user_files
from jaxrl_llm.run import user_code

SETTINGS = """
import collections, dataclasses, enum, functools, heapq, re, types
import numpy as np

WEIGHTS = {"length": 101, "unused": 901}
PARTS = [("short", 102), ("long", {"deep": [103]})]
WORDS, PATTERN, TABLE = {"a104", "b"}, re.compile("105"), np.array([106])
STATS = {"calls": 0, "scale": 107}
options = types.SimpleNamespace(cap=108, unused=902)

@dataclasses.dataclass
class Rule:
    points: int

class Level(enum.Enum):
    LOW = 109

class Base:
    def __call__(self, texts):
        return self.floor * 110

class Grader(Base):
    floor = 111

    def __init__(self, limits):
        self.limits, self.calls, self.unused = limits, 0, 903

    @property
    def limit(self):
        return self.limits["words"]

    def __call__(self, texts):
        self.calls += 1
        return super().__call__(texts) + self.limit

RULES, grader = {"a": Rule(112)}, Grader({"words": 113})
rounded = functools.partial(round, ndigits=114)

def capped(settings):
    return settings.cap

def score(texts, first, shares, scale=115, **more):
    STATS["calls"] += 1
    scores = {}
    scores["length"] = WEIGHTS["length"] * STATS["scale"] * first * scale
    shares = dict(shares)
    shares["a"] /= 2
    for rule in RULES.values():
        scores["rule"] = rule.points + more.pop("extra")
    used = PARTS, WORDS, PATTERN.search(""), TABLE.sum(), Level.LOW, rounded(0.5)
    return scores, used, capped(options), grader(texts)

reward = functools.partial(score, first=116, shares={"a": 117}, extra=118)
"""

STATE = """
import collections, functools, heapq
import numpy as np

CACHE, SEEN, HEAP, COUNTS, total, model = {}, set(), [], np.zeros(2), 0, None
BY_KIND, LOGS, TALLY = collections.defaultdict(list), {"a": [], "b": []}, {"n": 0}
ALIASED, PASSED = [], {"n": 0}

def bump(counter):
    counter["n"] += 1

def logged(function):
    @functools.wraps(function)
    def wrapper(*args, **options):
        wrapper.calls += 1
        return function(*args, **options)
    wrapper.calls = 0
    return wrapper

class Grader:
    made = 0

    def __init__(self):
        self.history, self.__calls = collections.deque(), 0

    @functools.cached_property
    def table(self):
        return {"a": 1}

    @logged
    def __call__(self, texts):
        type(self).made += 1
        self.__calls += 1
        self.history.append(texts)
        return self.table, self.made, str(self)

def counting():
    calls = 0
    def count():
        nonlocal calls
        calls += 1
    return count

grader, count = Grader(), counting()

@functools.cache
def depth(n, *rest):
    return n and depth(n - 1, rest)

def score(texts, memory, earlier=[]):
    global total, model
    total, model = total + 1, model or Grader()
    for text in texts:
        CACHE[text] = len(text)
        SEEN.add(text)
        heapq.heappush(HEAP, text)
        BY_KIND[text]
        LOGS[text[0]].append(text)
        memory.setdefault(text, 1)
    COUNTS[0] += 1
    TALLY["n"] = TALLY.get("n", 0) + 1
    log = ALIASED if texts else []
    log += texts
    earlier.extend(texts)
    bump(PASSED)
    return count(), grader(texts), depth(2), len(PASSED), COUNTS.sum()

reward = functools.partial(score, memory={})
"""


def loaded(folder, text):
    path = folder / f"mine_{len(list(folder.glob('*.py')))}.py"
    path.write_text(text)
    return _user_files.load(path)


@pytest.mark.parametrize("number", [*range(101, 119), 901, 902, 903])
def test_a_value_counts_wherever_it_is_kept_if_the_code_reads_it(tmp_path, number):
    assert SETTINGS.count(str(number)) == 1
    edited = SETTINGS.replace(str(number), "7")
    before, after = (user_code.digest(loaded(tmp_path, x).reward) for x in (SETTINGS, edited))
    assert (before != after) == (number < 900)


@pytest.mark.parametrize("text", [SETTINGS, STATE], ids=["settings", "state"])
def test_what_the_code_changes_as_it_runs_does_not_count(tmp_path, text):
    reward = loaded(tmp_path, text).reward
    before = user_code.sources(reward)
    reward(["a1", "b2"])
    assert user_code.sources(reward) == before


def test_a_value_that_is_changed_from_outside_counts(tmp_path):
    module = loaded(tmp_path, SETTINGS)
    before = user_code.digest(module.reward)
    module.STATS["scale"] = 2
    assert user_code.digest(module.reward) != before


def test_an_environments_class_and_its_arguments_count(tmp_path):
    text = """
import functools

class Game:
    limit = 5

    def __init__(self, prize):
        self.prize = prize

    def step(self, reply):
        self.turns += 1
        return self.prize * (self.turns < self.limit)

game = functools.partial(Game, prize=8)
"""
    texts = text, text + "# the same", text.replace("5", "6"), text.replace("8", "9")
    first, same, *others = (user_code.digest(loaded(tmp_path, x).game) for x in texts)
    assert first == same
    assert first not in others


def test_code_without_source_has_its_values_and_its_state_told_apart():
    names = {"WEIGHTS": {"a": 1}, "SEEN": []}
    reads, writes = eval("lambda: WEIGHTS['a'], lambda: SEEN.append(1)", names)
    before = user_code.digest(reads, writes)
    writes()
    assert user_code.digest(reads, writes) == before
    names["WEIGHTS"]["a"] = 2
    assert user_code.digest(reads, writes) != before


@pytest.mark.parametrize("place", range(7))
def test_no_text_is_recorded_and_yet_an_edit_to_one_counts(tmp_path, place):
    text = """
KEY, PAIR, TABLE = "secret0", ("secret1", 1), {"secret2": "secret3"}

def mine(x, key="secret4"):
    return KEY, PAIR, TABLE, key, f"{x}?key=secret5", b"secret6"
"""
    edited = text.replace(f"secret{place}", "other")
    before, after = (user_code.sources(loaded(tmp_path, x).mine) for x in (text, edited))
    assert "secret" not in str(before)
    assert before != after
