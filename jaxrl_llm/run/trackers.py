"""Send a run's metrics to TensorBoard and to Weights & Biases."""

import contextlib
import importlib.util
import json
import time
import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from jaxrl_llm.errors import InputError, require
from jaxrl_llm.run.folder import plain
from jaxrl_llm.storage.formats import CODE_SETTINGS, replace_file

_Log = Callable[[int, dict[str, float]], None]
_LONGEST_NAME = 120  # characters, which any file system takes


@contextlib.contextmanager
def _tensorboard(folder: Path, config: dict[str, Any], done: int, name: str) -> Iterator[_Log]:
    """TensorBoard is told to forget the steps after `done`, which are about to be run again."""
    from tensorboardX import SummaryWriter

    first = done + 1 if done else 0
    suffix = f".{time.time_ns()}"  # or two starts within a second would share a file
    place = str(folder / "tensorboard" / name[-_LONGEST_NAME:])  # it shows runs by their paths
    with SummaryWriter(place, purge_step=first, flush_secs=10, filename_suffix=suffix) as writer:

        def log(step: int, numbers: dict[str, float]) -> None:
            for name, value in numbers.items():
                writer.add_scalar(name, value, step)

        yield log


@contextlib.contextmanager
def _wandb(folder: Path, config: dict[str, Any], done: int, name: str) -> Iterator[_Log]:
    """W&B cannot forget steps, so the folder notes the run's id and the last step that it got."""
    import wandb

    note = folder / "wandb.json"
    new: dict[str, Any] = {"id": uuid.uuid4().hex[:16], "step": -1}
    sent = json.loads(note.read_bytes()) if done and note.exists() else new
    try:
        run = wandb.init(
            id=sent["id"],
            name=name or folder.name,
            dir=folder,
            config=config,
            resume="allow",
            allow_val_change=True,
            reinit="create_new",
        )
    except wandb.Error as error:
        raise InputError(
            f"W&B did not start: {error} Check `wandb login` and the WANDB_ variables, "
            "or set WANDB_MODE=offline."
        ) from None
    latest, failed = sent["step"], True

    def log(step: int, numbers: dict[str, float]) -> None:
        nonlocal latest
        if step > sent["step"]:
            run.log(numbers, step=step)
            latest = step
            # W&B holds a step back until the next one begins, or the run ends.
            replace_file(note, json.dumps(sent | {"step": step - 1}))

    try:
        yield log
        failed = False
    finally:
        run.finish(exit_code=int(failed))  # `with run` would print a traceback for bad input
        replace_file(note, json.dumps(sent | {"step": latest}))


_TRACKERS = {"tensorboard": ("tensorboardX", _tensorboard), "wandb": ("wandb", _wandb)}


class Tracker(NamedTuple):
    """The trackers of a run. Make one with `tracking`."""

    logs: Sequence[_Log]

    def log(self, step: int, metrics: Mapping[str, Any]) -> None:
        """Send the finite numbers in `metrics`. A step may be given in parts, but never go back."""
        for log in self.logs:
            numbers = {k: x for k, x in plain(metrics).items() if isinstance(x, int | float)}
            log(step, {name: value for name, value in numbers.items() if name != "step"})


def check(names: Sequence[str]) -> None:
    """Refuse a tracker that is unknown or not installed."""
    require(not isinstance(names, str), f"Give the trackers as a list: [{names!r}].")
    for name in names:
        require(name in _TRACKERS, f"Unknown tracker {name!r}. Use {' or '.join(_TRACKERS)}.")
        package = _TRACKERS[name][0]
        require(
            importlib.util.find_spec(package),
            f"Tracking with {name} needs {package}. Run: pip install {package}",
        )


@contextlib.contextmanager
def tracking(
    names: Sequence[str], folder: Path, config: Mapping[str, Any], done: int = 0, lane: str = ""
) -> Iterator[Tracker]:
    """Open the named trackers for the run in `folder`, which goes on after step `done`.

    A sweep's lane is shown under the name `lane`.
    """
    check(names)
    shown = plain({name: x for name, x in config.items() if name not in CODE_SETTINGS})
    with contextlib.ExitStack() as stack:
        opened = (_TRACKERS[name][1](folder, shown, done, lane) for name in dict.fromkeys(names))
        yield Tracker([stack.enter_context(each) for each in opened])
