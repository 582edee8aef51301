"""The `compare` command."""

import dataclasses
import json
from typing import Annotated

import tyro


@dataclasses.dataclass(kw_only=True)
class Compare:
    """Say whether B differs from A by more than problems and seeds would explain.

    Example: jaxrl-llm compare evals/base evals/trained, or 'runs/grpo-*' 'runs/dcpo-*'
    """

    a: Annotated[tyro.conf.Positional[str], tyro.conf.arg(metavar="A")]
    """The folder of an evaluation or a run; for seeds, a folder of those, a quoted glob or a list
    with commas; or part of a sweep, as in runs/grid:method=grpo,lr=0.01 for its seeds or
    runs/grid:best for one lane."""
    b: Annotated[tyro.conf.Positional[str], tyro.conf.arg(metavar="B")]
    """The same, for the other side."""
    metric: str | None = None
    """A score such as greedy or pass@8, or a logged metric: by default the first that both have."""
    shared_only: bool = False
    """Compare on the problems that all results have, when some have others."""
    json: bool = False
    """Print one JSON object in place of the summary."""

    def run(self) -> None:
        from jaxrl_llm.evaluation.comparison import compare

        result = compare(self.a, self.b, self.metric, shared_only=self.shared_only)
        fields = dataclasses.asdict(result) | {"verdict": result.verdict}
        print(json.dumps(fields) if self.json else result)
