"""The `jaxrl-llm` command: flags to calls. A command imports JAX only once it runs."""

import os
import sys
from collections.abc import Sequence
from typing import Any

import platformdirs
import tyro

from jaxrl_llm.cli.compare import Compare
from jaxrl_llm.cli.data import Data
from jaxrl_llm.cli.evaluate import Eval
from jaxrl_llm.cli.export import Export
from jaxrl_llm.cli.flags import Plan, Sweep, Train
from jaxrl_llm.cli.report import Report
from jaxrl_llm.errors import InputError, Terminated

_DESCRIPTION = """Reinforcement learning on language models in JAX.

Try `jaxrl-llm train`, which teaches a small model sums in a few minutes."""
_COMMANDS: dict[str, Any] = {
    command.__name__.lower(): command
    for command in (Train, Sweep, Eval, Compare, Report, Export, Plan, Data)
}


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command and return its exit status: 2 for bad input, 130 or 143 if stopped."""
    flags = tyro.extras.subcommand_cli_from_dict(
        _COMMANDS, prog="jaxrl-llm", description=_DESCRIPTION, args=argv
    )
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", platformdirs.user_cache_dir("jaxrl_llm"))
    os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0.1")
    try:
        return flags.run() or 0
    except InputError as error:
        print(f"Error: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt as signal:
        resumes = type(flags) in (Train, Sweep, Eval)
        print(
            "Stopped." + " Repeat the command with the same --out to resume." * resumes,
            file=sys.stderr,
        )
        return 143 if isinstance(signal, Terminated) else 130
