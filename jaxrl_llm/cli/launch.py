"""The flags of a command that may run on several hosts, and the failures of its hardware."""

import contextlib
import os
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING

from jaxrl_llm import _xla
from jaxrl_llm.errors import HostLost, InputError
from jaxrl_llm.settings import Hosts

if TYPE_CHECKING:
    from jaxrl_llm.hosts.roll_call import RollCall

_DETERMINISTIC = "--xla_gpu_exclude_nondeterministic_ops=true"


@dataclass(frozen=True, kw_only=True)
class Launch(Hosts):
    """A TPU pod, Slurm, Open MPI and Kubernetes are detected, and need none of these."""

    deterministic: bool = False
    """On GPUs, use only kernels that give the same bits each time, so that a resume is exact."""


def start(flags: Launch) -> "RollCall | None":
    """Set XLA up and wait for any other hosts. This comes before anything slow."""
    from jaxrl_llm.hosts import joining

    if flags.deterministic:
        os.environ["XLA_FLAGS"] = f"{os.environ.get('XLA_FLAGS', '')} {_DETERMINISTIC}".strip()
    if getattr(flags, "reward_device", "cpu") != "cpu":
        _xla.set_memory_share(_xla.SHARE_BESIDE_TORCH)
    joining.join(flags)
    return joining.others()


def prepare_cache() -> None:
    from jaxrl_llm import starting

    starting.prepare_cache()


@contextlib.contextmanager
def explained() -> Iterator[None]:
    """Say in plain words that a device ran out of memory, or that a host was lost."""
    try:
        yield
    except InputError:
        raise
    except Exception as error:
        import jax

        if not isinstance(error, jax.errors.JaxRuntimeError | ValueError):
            raise
        cause = f"{str(error).splitlines()[0]:.300}" if str(error) else ""
        if "RESOURCE_EXHAUSTED" in cause:
            raise InputError(
                f"A device ran out of memory ({cause}). Lower --micro-batch or --sample-batch (for "
                "eval, --batch), or use --lora-rank or --mesh fsdp=N. `jaxrl-llm plan` finds what "
                "fits."
            ) from None
        if jax.process_count() > 1 and any(x in cause for x in ("Gloo", "UNAVAILABLE", "NCCL")):
            raise HostLost(
                f"lost another host ({cause}). Restart all the hosts to resume."
            ) from None
        raise
