"""When further tuning changes a method's best values, set aside its lanes at the earlier ones."""

import itertools
from collections.abc import Sequence

from jaxrl_llm import hosts
from jaxrl_llm.evaluation import lane_table
from jaxrl_llm.evaluation.runs import Runs
from jaxrl_llm.report import sweep_files
from jaxrl_llm.storage import lane_names, lanes
from jaxrl_llm.storage.formats import PARENT, START, TEACHER, VERDICT, replace_file
from jaxrl_llm.storage.outputs import held
from jaxrl_llm.storage.paths import AnyPath, files_in, move_tree
from jaxrl_llm.sweeps.batches import key_of
from jaxrl_llm.sweeps.grid import Grid


def set_aside(out: AnyPath, best: Grid) -> AnyPath | None:
    """Move the lanes whose values `best` lacks into a sweep of their own, and return its folder."""
    place = None
    with hosts.together():
        if hosts.is_first() and _superseded(out, best):
            with held(out, "run"):
                place = _move(out, _superseded(out, best))
    return place


def _superseded(out: AnyPath, best: Grid) -> list[lanes.StoredBatch]:
    wanted = {key_of(x.name, x.lanes[0].place | {"seed": 0}, best) for x in best.programs()}
    return [
        batch
        for batch in lanes.read_index(out)
        if key_of(batch.method, lanes.StoredLane(batch, 0).values | {"seed": 0}, best) not in wanted
    ]


def _move(out: AnyPath, batches: Sequence[lanes.StoredBatch]) -> AnyPath:
    """The indexes are written last, so after a kill this finds the same batches and folder."""
    places = (out / f"earlier-{number}" for number in itertools.count(1))
    place = next(x for x in places if not (x / lanes.INDEX).is_file())
    (place / lanes.FOLDER).mkdir(parents=True, exist_ok=True)

    names = [x for x in ("config.json", VERDICT) if (out / x).is_file()]
    for shared in (x for x in (START, TEACHER, PARENT) if (out / x).is_dir()):
        names += [f"{shared}/{x}" for x in files_in(out / shared)]
    for name in names:
        (place / name).parent.mkdir(parents=True, exist_ok=True)
        replace_file(place / name, (out / name).read_bytes())
    if (out / lane_table.FILE).is_file():
        runs, moved = Runs.load(out), {batch.method for batch in batches}
        if methods := [name for name in runs.axes["method"] if name in moved]:
            sweep_files.save(runs.sel(method=methods), place)
    for name in (VERDICT, lane_names.BEST_FILE, lane_table.FILE):
        (out / name).unlink(missing_ok=True)

    for batch in batches:
        if (out / batch.folder).is_dir():
            move_tree(out / batch.folder, place / batch.folder)
    replace_file(place / lanes.INDEX, lanes.index_text(batches))
    kept = [batch for batch in lanes.read_index(out) if batch not in batches]
    replace_file(out / lanes.INDEX, lanes.index_text(kept))
    return place
