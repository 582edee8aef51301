"""The unit in which a quantity is given, and whether an answer's unit contradicts the gold's."""

import collections
import dataclasses
import functools
import math
import re

from jaxrl_llm.rewards._verifier import notation
from jaxrl_llm.rewards._verifier.notation import UPRIGHT

# Each line has a unit's spellings and its definition. Those that take a prefix have one symbol.
_METRIC = """
m meter metre
g gram gramme
s second sec
A ampere amp
mol mole
L liter litre l = 0.001 m^3
Hz hertz = 1 / s
N newton = kg m / s^2
J joule = N m
W watt = J / s
Wh = 3600 J
Pa pascal = N / m^2
V volt = W / A
Omega ohm = V / A
cal calorie
eV electronvolt
B byte
"""
_OTHERS = """
inch inches in = 2.54 cm
foot feet ft = 12 in
yard yd = 3 ft
mile mi = 5280 ft
acre = 43560 ft^2
hectare ha = 10000 m^2
cc = cm^3
minute min = 60 s
hour hr h = 60 min
day = 24 h
week wk = 7 day
month mo
year yr = 12 month
decade = 10 year
century centuries = 100 year
mph = mi / h
kph kmph kmh = km / h
kilo = kg
pound lb
ounce oz
ton tonne
gallon gal
quart qt
pint pt
cup
tablespoon tbsp
teaspoon tsp
dollar usd buck
cent penny pennies pence
euro eur
yen yuan rmb
rupee rs
percent
degree deg
radian rad
celsius centigrade coulomb C
fahrenheit farad F
kelvin K
"""
_PREFIXES = {
    **{("n", "nano"): 1e-9, ("mu", "micro"): 1e-6, ("m", "milli"): 1e-3, ("c", "centi"): 1e-2},
    **{("d", "deci"): 0.1, ("k", "kilo"): 1e3, ("M", "mega"): 1e6, ("G", "giga"): 1e9},
}
_CURRENCIES = {"$": "dollar", "€": "euro", "£": "pound", "¥": "yen", "₹": "rupee"}
_TEMPERATURES = ("celsius", "fahrenheit", "kelvin")
_POWERS_BEFORE, _POWERS_AFTER = (
    {"square": 2, "sq": 2, "cubic": 3, "cu": 3},
    {"squared": 2, "cubed": 3},
)
_PER = ("/", "per", "a", "an", "each", "every")
_LONGEST = 300  # characters, since no time limit guards this as it does the algebra
_MATHS = re.compile(r"\$\$[^$]+\$\$|(?<!\\)\$((?:\\\$|[^$])*[^$\\])\$(?!\d)")


@dataclasses.dataclass
class _Unit:
    """So many times a product of base units, each with its power."""

    size: float = 1.0
    powers: dict[str, int] = dataclasses.field(default_factory=dict)

    def times(self, other: "_Unit", power: int = 1) -> "_Unit":
        powers = collections.Counter(self.powers)
        powers.update({base: x * power for base, x in other.powers.items()})
        return _Unit(self.size * other.size**power, {k: x for k, x in powers.items() if x})

    def equals(self, other: "_Unit") -> bool:
        return self.powers == other.powers and math.isclose(self.size, other.size)


@dataclasses.dataclass
class _Quantity:
    """A `number` as it is written, with the units above and below its fraction's bar."""

    number: str
    above: _Unit
    below: _Unit


_UNITS: dict[str, _Unit] = {}


def _named(word: str) -> _Unit | None:
    """A single letter keeps its case. A longer name may have any, and may be a plural."""
    plain = word.lower() if len(word) > 1 else word
    singular = plain.removesuffix("s") if len(word) > 2 else word
    return _UNITS.get(word) or _UNITS.get(plain) or _UNITS.get(singular)


def _product(text: str) -> tuple[_Unit, _Unit]:
    """The units that `text` opens with, above and below the bar. Any other word ends them."""
    sides, side, power = [_Unit(), _Unit()], 0, 1
    words = re.findall(r"([a-zA-Z]+|/|\d)(?:\^\{?(-?\d)\}?)?", text)
    last = None
    for i, (word, exponent) in enumerate(words):
        is_preposition = word == "in" and (last or words[i + 1 :]) and not exponent and power == 1
        if word in _PER:
            side = 1
        elif word in _POWERS_BEFORE:
            power = _POWERS_BEFORE[word]
        elif word in _POWERS_AFTER and last:
            sides[side] = sides[side].times(last, _POWERS_AFTER[word] - 1)
        elif (unit := _named(word)) and not (is_preposition and words[i + 1 :][:1] != [("/", "")]):
            if not (last and last.powers == {"degree": 1} and {*unit.powers} & {*_TEMPERATURES}):
                sides[side] = sides[side].times(unit, power * int(exponent or 1))
            else:
                sides[side] = unit
            last, power = unit, 1
        else:
            break
    return sides[0], sides[1]


def _define(line: str, is_metric: bool) -> None:
    spellings, _, definition = line.partition(" = ")
    first, *others = spellings.split()
    unit = _Unit(1, {first: 1})
    if definition:
        size = re.match(r"[\d.]*", definition)
        assert size
        above, below = _product(definition[size.end() :])
        unit = _Unit(float(size[0] or 1)).times(above).times(below, -1)
    _UNITS.update(dict.fromkeys((first, *others), unit))
    for (symbol, prefix), factor in _PREFIXES.items() if is_metric else ():
        names = [symbol + first, *((prefix if len(x) > 1 else symbol) + x for x in others)]
        _UNITS.update(dict.fromkeys(names, _Unit(factor).times(unit)))


for _table in (_METRIC, _OTHERS):
    for _line in _table.strip().splitlines():
        _define(_line, _table is _METRIC)


def _quantity(entry: str) -> _Quantity:
    """The result that an entry of a list states. It has no unit if it has variables."""
    text = notation.option(re.split(r"=|\\approx", entry)[-1].strip())[1].replace(UPRIGHT, "")
    currency = next((x for x in _CURRENCIES.values() if f"¤{x}¤" in text), None)
    text = re.sub(r"¤\w+¤", "", text).replace("%", " percent").replace(r"^\circ", " degree ")
    text = re.sub(r"\\frac\{([ a-zA-Z][^{}]*)\}\{((?:[^{}]|\{[^{}]*\})*)\}", r" \1 / \2", text)
    text = re.sub(rf"\\cdot|\b(?:{'|'.join(notation.SCALES)})s?\b", " ", text)
    text = re.sub(r"\\(?=Omega)|\\(mu) *", r"\1", text)
    first_word = re.search(r"(?<![\\a-zA-Z])(?!e-?\d)[a-zA-Z]|/ ?[a-zA-Z]|$", text)
    assert first_word
    number, words = text[: first_word.start()].strip(), text[first_word.start() :]
    above, below = _product(words)
    is_formula = re.search(r"[-+*/(]$", number) or re.search(r"[-+*] ?\w(?<!\^\{-\d)|[ /]\d", words)
    if is_formula or not number or number.count("{") != number.count("}"):
        above, below = _Unit(), _Unit()
    if currency and not above.powers:
        above = _UNITS[currency]
    return _Quantity(notation.squashed(number), above, below)


def _quantities(text: str) -> list[_Quantity]:
    text = text[-_LONGEST:]
    text = _MATHS.sub(lambda found: found[1] or found[0].strip("$"), text).replace("¢", " cents")
    text = re.sub(r"\\euro\b", "€", text.replace(r"\pounds", "£"))
    text = re.sub(r"\\?([$€£¥₹])", lambda found: f"¤{_CURRENCIES[found[1]]}¤", text)
    entries = notation.entries(re.sub(r"\\(?:pm|mp)", "+", notation.respelled(text)))
    return [_quantity(part) for entry in entries for part in notation.ordered(entry)[1]]


def _agree(one: _Quantity, other: _Quantity) -> bool:
    bases = {*one.above.powers, *other.above.powers}
    if not (one.above.powers and other.above.powers):
        return True
    if len(bases) == 2 and "degree" in bases and bases & {*_TEMPERATURES}:
        return True
    if one.above.times(one.below, -1).equals(other.above.times(other.below, -1)):
        return True
    # "$5 a day" may answer for "$5", but a speed is no distance.
    is_left_out = not (one.below.powers and other.below.powers)
    return is_left_out and one.above.equals(other.above) and one.above.powers != {"m": 1}


@functools.lru_cache(maxsize=256)
def has_unit(text: str) -> bool:
    return any(x.above.powers for x in _quantities(text))


def contradict(gold: str, answer: str) -> bool:
    """Whether the answer gives a number in another unit than the gold, where both name one."""
    golds = _quantities(gold)
    for given in _quantities(answer):
        meant = [x for x in golds if x.number == given.number] or golds
        if not any(_agree(x, given) for x in meant):
            return True
    return False


def set_upright(text: str) -> str:
    r"""`5 m` as `5 \text{m}`, which cannot be read as a product. Other text stays as it is."""
    found = re.fullmatch(r"(-?[\d.,/]+) ([a-zA-Z]+)((?:\^\d|/[a-zA-Z]+)*)", text)
    if not (found and _named(found[2])):
        return text
    return found[1] + re.sub(r"[a-zA-Z]+", r"\\text{\g<0>}", f" {found[2]}{found[3]}")
