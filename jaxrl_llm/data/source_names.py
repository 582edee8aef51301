"""Which source a row comes from, and the names under which each source's results are logged."""

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from jaxrl_llm.storage.paths import Place, at

SOURCE = "_data_source"
"""A row's entry for the name of its source, if there are several."""
PREFIX = "source/"


def plain(name: Any) -> str:
    """A name that can be one part of a metric's."""
    return re.sub(r"[^\w.-]+", "_", str(name))


def prefix(name: str) -> str:
    """What the names of a source's metrics and scores start with."""
    return f"{PREFIX}{name}/"


def of_rows(rows: Sequence[Mapping[str, Any]]) -> list[str]:
    """Each row's source, or an empty list unless every row has one."""
    given = [row.get(SOURCE) for row in rows]
    if None in given:
        return []
    names = {text: plain(text) for text in {*map(str, given)}}
    return [names[str(x)] for x in given]


def _ever_longer(path: str, is_file: bool) -> Iterator[str]:
    """A file's name without its suffixes and with them, and then with more and more folders."""
    *folders, name = path.split("/")
    stem = re.sub(r"(?<=.)(\.[A-Za-z]\w*){1,2}$", "", name) if is_file else name
    for start in range(len(folders), -1, -1):
        yield from (plain("_".join([*folders[start:], x])) for x in (stem, name))


def of_places(sources: Sequence[Place]) -> list[str]:
    """The shortest names that tell the sources apart, however their paths are written.

    A source that is given twice has the same name both times.
    """
    paths = [str(at(x).resolve() if at(x).exists() else x) for x in sources]
    choices = {x: [*_ever_longer(x, at(x).is_file())] for x in paths}
    names = {}
    for number, (path, own) in enumerate(choices.items(), 1):
        taken = {name for other, x in choices.items() if other != path for name in x}
        names[path] = next((x for x in own if x not in taken), f"{own[0]}_{number}")
    return [names[path] for path in paths]
