"""Keep each of the benchmark's results as a line of a file, and make a table of the newest."""

import json
from pathlib import Path
from typing import Any

from measuring import ratio

_OF_OURS = ("Work", "Size", "From", "Seconds", "The first time", "Memory")
_HEADINGS = (*_OF_OURS, "Beside", "Its seconds", "Its memory", "Ratio")


def append(file: Path, case: dict[str, Any], system: str, figures: dict[str, Any]) -> None:
    file.parent.mkdir(parents=True, exist_ok=True)
    with file.open("a") as opened:
        print(json.dumps({"case": case, "system": system, "figures": figures}), file=opened)


def _cells(x: dict[str, Any]) -> tuple[str, ...]:
    return f"{x['step']:.3g}", f"{x['first']:.3g}", f"{x['memory']:.1f} GB"


def table(file: Path) -> str:
    """A row in Markdown for each case beside its fastest peer, and beside any other checkout."""
    cases: dict[str, dict[str, Any]] = {}
    for line in map(json.loads, file.read_text().splitlines()):
        cases.setdefault(json.dumps(line["case"]), {})[line["system"]] = line["figures"]
    rows = [_HEADINGS, ("-",) * len(_HEADINGS)]
    for key, systems in cases.items():
        if not (ours := systems.pop("jaxrl_llm", None)):
            continue
        case, baseline = json.loads(key), systems.pop("baseline", None)
        if ours.get("sampling"):  # so the job also trains, which that system does not
            systems.pop("continuous", None)
        peers = sorted(systems.items(), key=lambda peer: ratio(peer[1], ours))[:1]
        work = ", ".join([case["workload"], *(f"{k} {x}" for k, x in case["changes"].items())])
        start = (work, case["size"], "Command" if case["command"] else "Python", *_cells(ours))
        if baseline:
            peers.append(("baseline", baseline))
        for name, x in peers:
            seconds, _, memory = _cells(x)  # a peer's first step may be cut short
            rows.append((*start, name, seconds, memory, f"{ratio(x, ours):.2f}"))
        if not peers:
            rows.append((*start, *[""] * (len(_HEADINGS) - len(start))))
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)
