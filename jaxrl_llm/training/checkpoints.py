"""Save and restore a run's state with orbax."""

from pathlib import Path

import jax
import orbax.checkpoint as ocp

from jaxrl_llm._formats import FORMAT_VERSION
from jaxrl_llm.errors import InputError
from jaxrl_llm.training.state import State


class Checkpoints:
    """The two newest states of a run, in `checkpoints/STEP`."""

    def __init__(self, folder: Path) -> None:
        options = ocp.CheckpointManagerOptions(
            max_to_keep=2, cleanup_tmp_directories=True, enable_async_checkpointing=False
        )
        self._manager = ocp.CheckpointManager(
            folder / "checkpoints", options=options, metadata={"format_version": FORMAT_VERSION}
        )

    @property
    def latest(self) -> int:
        """The step of the newest complete checkpoint, or 0."""
        return int(self._manager.latest_step() or 0)

    def save(self, step: int, state: State) -> None:
        if step > self.latest:
            self._manager.save(step, args=ocp.args.StandardSave(state._asdict()))

    def restore(self, blank: State) -> State:
        """The newest state, laid out on the devices like `blank`, which is given up."""
        target = jax.tree.map(ocp.utils.to_shape_dtype_struct, blank._asdict())
        jax.tree.map(lambda x: x.delete(), blank)
        try:
            return State(
                **self._manager.restore(self.latest, args=ocp.args.StandardRestore(target))
            )
        except Exception as error:
            raise InputError(
                f"The checkpoint {self._manager.directory / str(self.latest)} is damaged or "
                f"belongs to another model or method ({str(error).splitlines()[0]:.200}). "
                "Move it away to resume from the one before."
            ) from error
