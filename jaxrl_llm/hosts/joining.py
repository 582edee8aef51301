"""Join this process to the other hosts, and take leave of them. A process joins only once."""

import atexit
import dataclasses
import sys

from jaxrl_llm import hosts, notes
from jaxrl_llm.errors import InputError, exit_status, require
from jaxrl_llm.hosts import launchers
from jaxrl_llm.hosts.launchers import Cluster
from jaxrl_llm.hosts.roll_call import RollCall
from jaxrl_llm.settings import Hosts

_SILENT_SECONDS = 30  # after which JAX counts a host as lost


@dataclasses.dataclass
class _Process:
    is_alone: bool = False  # whether it has found, or been told, that there are no others
    roll: RollCall | None = None


_process = _Process()


def _cluster(given: Hosts) -> Cluster | None:
    require(given.wait_minutes > 0, f"--wait-minutes must be above 0, not {given.wait_minutes}.")
    if (given.coordinator, given.hosts, given.host_id) == (None, None, None):
        return launchers.detect()
    if given.hosts == 1 and not given.host_id:
        return None
    if given.coordinator is None or given.hosts is None or given.host_id is None:
        raise InputError("Give --coordinator, --hosts and --host-id together.")
    require(0 <= given.host_id < given.hosts, "--host-id must be from 0 and below --hosts.")
    host, _, port = given.coordinator.rpartition(":")
    require(
        host and port.isdecimal() and 0 < int(port) < 2**16, "Write --coordinator as HOST:PORT."
    )
    return Cluster("--coordinator", given.coordinator, given.hosts, given.host_id)


def _has_joined() -> bool:
    if "jax" not in sys.modules:
        return False
    import jax

    return jax.distributed.is_initialized()


def is_settled() -> bool:
    """Whether this process runs alone or has joined, which the user's own code may have done."""
    return _process.is_alone or _has_joined()


def others() -> RollCall | None:
    """The lines to any other hosts, which must be told how this one ends."""
    return _process.roll


def join(given: Hosts) -> None:
    """Wait for the other hosts, if there are any. This must come before JAX first computes."""
    if _has_joined():
        return
    cluster = _cluster(given)
    if cluster is None:
        _process.is_alone = True
        return
    import jax
    from jax._src import xla_bridge

    this = f"Host {cluster.host_id} of {cluster.hosts} ({cluster.launcher})"
    require(
        not xla_bridge.backends_are_initialized(),
        f"{this} cannot join the others, since JAX has already started without them. Call "
        "jaxrl_llm.join_hosts() first in your program, or join_hosts(hosts=1) for runs that are "
        "each on their own.",
    )
    notes.say(f"{this} is joining {cluster.coordinator} ...", any_host=True)
    roll = RollCall(cluster, given.wait_minutes)
    roll.take()
    jax.config.update("jax_enable_preemption_service", False)  # it would swallow SIGTERM
    jax.distributed.initialize(
        cluster.coordinator,
        cluster.hosts,
        cluster.host_id,
        cluster.local_device_ids,
        cluster_detection_method="deactivate",
        heartbeat_timeout_seconds=_SILENT_SECONDS,
    )
    # On a TPU, JAX numbers the hosts by their places in the slice, and not as the launcher does.
    hosts.names[:] = hosts.gather(roll.names[cluster.host_id])
    _process.roll = roll
    atexit.register(_leave_with_python, roll)


def _leave_with_python(roll: RollCall) -> None:
    """Without this, the others would take the end of a user's program for a lost host."""
    error = getattr(sys, "last_value", None)  # which an uncaught exception leaves behind
    if error is None or hasattr(sys, "ps1"):  # an interactive session has outlived its errors
        roll.end(0)
    else:
        roll.end(exit_status(error), f"It raised {type(error).__name__}: {error}")
