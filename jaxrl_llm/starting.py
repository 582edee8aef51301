"""Start JAX on one host or several, from Python as from the command."""

import os
import sys

from jaxrl_llm import hosts, notes, settings
from jaxrl_llm.errors import InputError, Outage
from jaxrl_llm.hosts import joining
from jaxrl_llm.settings import Hosts
from jaxrl_llm.storage.outputs import is_shared
from jaxrl_llm.storage.paths import BucketPath, at


def join_hosts(
    *,
    coordinator: str | None = None,
    hosts: int | None = None,
    host_id: int | None = None,
    wait_minutes: float = Hosts.wait_minutes,
) -> None:
    """Connect this process to the others that run the same program, on a pod or a cluster.

    ```python
    import jaxrl_llm

    jaxrl_llm.join_hosts()
    ```

    `policies.language_model`, `rewards.reward_model`, `train` and `sweep` do this by themselves on
    a TPU pod and under Slurm, Open MPI or Kubernetes. Call it first in your program if that uses
    JAX before them, as making a device task does, or if it needs any of these arguments. A process
    that has joined already, also by `jax.distributed.initialize`, stays as it is.

    Args:
        coordinator: The address of host 0, as `"HOST:PORT"`. Give it with `hosts` and `host_id`.
            If all three are None, they come from the launcher, and with none this host is alone.
        hosts: The number of hosts. With 1, this process runs alone, also under a launcher.
        host_id: This host's number, from 0.
        wait_minutes: How long to wait for the other hosts.

    Raises:
        InputError: If the arguments or the launcher's variables are incomplete, or if there are
            other hosts and JAX has already started without them.
    """
    joining.join(Hosts(**settings.values(locals(), Hosts)))
    prepare_cache()


def join_unless_settled() -> None:
    """Join any hosts that a launcher has started, unless the user or the command has decided."""
    if not joining.is_settled():
        joining.join(Hosts())
        if joining.others():
            prepare_cache()


def prepare_cache() -> None:
    """Let the compilation cache lie in a bucket, and switch it off unless all hosts share it.

    Only the first host writes it. If that one alone found a program there, GPUs would hang: the
    others would wait for it to tune their kernels with them.
    """
    is_in_bucket = isinstance(at(os.environ.get("JAX_COMPILATION_CACHE_DIR", "")), BucketPath)
    if "jax" not in sys.modules and not is_in_bucket:
        return  # a lone host's own folder needs nothing, and the command may never need JAX
    import jax

    place = jax.config.values["jax_compilation_cache_dir"]
    folder = at(place) if place and jax.config.values["jax_enable_compilation_cache"] else None
    if isinstance(folder, BucketPath):
        jax.config.update("jax_compilation_cache_dir", str(folder))
        jax.config.update("jax_persistent_cache_enable_xla_caches", "none")  # they must be local
    if hosts.count() == 1:
        return
    everyone_has_one = all(hosts.gather(folder is not None))
    try:
        if everyone_has_one and folder and is_shared(folder):
            return
    except Outage:
        raise
    except InputError:  # a cache that cannot be written is not shared either
        pass
    jax.config.update("jax_enable_compilation_cache", False)
    if folder:
        notes.say(
            "Note: the hosts share no compilation cache, so each start compiles again. To keep "
            "one, set JAX_COMPILATION_CACHE_DIR to a bucket or a shared folder."
        )
