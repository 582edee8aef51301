"""The `report` command."""

from dataclasses import dataclass
from typing import Annotated

import tyro

from jaxrl_llm import notes
from jaxrl_llm.storage.paths import at


@dataclass(kw_only=True)
class Report:
    """Write a run's page of curves, warnings and completions, or overlay several runs on one.

    A sweep's page ranks its settings, shows their curves over seeds and opens any lane.

    Example: jaxrl-llm report runs/grpo runs/dcpo --out both.html
    """

    runs: Annotated[
        tyro.conf.Positional[tuple[str, ...]],
        tyro.conf.arg(metavar="RUN [RUN ...]", help_behavior_hint=""),
    ]
    """Folders that train wrote or is still writing, lanes such as runs/grid:best, or sweeps."""
    out: Annotated[str | None, tyro.conf.arg(metavar="FILE")] = None
    """The page: by default report.html in the run's folder, or ./runs.html for several runs. It
    replaces an earlier report, and no other file."""

    def run(self) -> None:
        from jaxrl_llm import report

        default = at(self.runs[0]) / "report.html" if len(self.runs) == 1 else "runs.html"
        out = self.out or default
        report.write(self.runs, out)
        notes.say(f"The report is {out}")
