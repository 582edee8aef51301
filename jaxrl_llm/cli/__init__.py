"""The `jaxrl-llm` command: flags to calls."""

import sys
from collections.abc import Sequence

import tyro

from jaxrl_llm.cli.flags import Sweep, Train
from jaxrl_llm.errors import InputError

_DESCRIPTION = """Reinforcement learning on language models in JAX.

Try `jaxrl-llm train`, which teaches a small model sums in a few minutes."""


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command and return its exit status: 2 for bad input, 130 if interrupted."""
    flags = tyro.extras.subcommand_cli_from_dict(
        {"train": Train, "sweep": Sweep}, prog="jaxrl-llm", description=_DESCRIPTION, args=argv
    )
    try:
        from jaxrl_llm.cli import commands  # after parsing, so that --help does not wait for JAX

        commands.run(flags)
    except InputError as error:
        print(f"Error: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        resume = " Repeat the command with the same --out to resume." * isinstance(flags, Train)
        print(f"Stopped.{resume}", file=sys.stderr)
        return 130
    return 0
