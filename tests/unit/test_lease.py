"""One writer for a folder, with writers that cannot see each other's locks."""

import concurrent.futures
import contextlib
import threading
import uuid

import jax.numpy as jnp
import pytest

from jaxrl_llm import InputError
from jaxrl_llm.storage import lease
from jaxrl_llm.storage.checkpoints import Checkpoints, Kept
from jaxrl_llm.storage.formats import COMMIT_FILE, saved_steps
from jaxrl_llm.storage.outputs import held
from jaxrl_llm.storage.paths import at


@pytest.fixture(params=["local", "s3", "gs"])
def folder(request, tmp_path, monkeypatch):
    """Each writer seems to be on a machine of its own."""
    monkeypatch.setattr(lease.Lease, "_sign_of", lambda *_: tmp_path / uuid.uuid4().hex)
    monkeypatch.setattr(lease, "BEAT_SECONDS", 0.05)
    if request.param == "local":
        return tmp_path / "run"
    request.getfixturevalue("faults")
    return at(f"{request.param}://bucket/{uuid.uuid4().hex}")


def test_a_live_writer_keeps_the_folder_until_it_leaves(folder, capsys):
    with held(folder, "run") as first:
        with pytest.raises(InputError, match="Another run is writing"), held(folder, "run"):
            pass
        first.require_held()
    assert list(folder.iterdir()) == []
    capsys.readouterr()
    with held(folder, "run"):
        assert "Waiting" not in capsys.readouterr().err


def test_a_silent_writer_is_replaced_and_writes_nothing_when_it_wakes(folder, monkeypatch, capsys):
    monkeypatch.setattr(lease, "SILENT_SECONDS", 0.3)
    monkeypatch.setattr(lease.Lease, "_beat", lambda self: self._released.wait())
    with contextlib.ExitStack() as stack:
        frozen = stack.enter_context(held(folder, "run"))
        heartbeat = (folder / ".writer-1").read_bytes()
        with held(folder, "run") as second:
            second.upload()
        (folder / ".writer-1").write_bytes(heartbeat)  # which was under way when it froze
        with pytest.raises(InputError, match="Another run has taken over"):
            frozen.upload()
    capsys.readouterr()
    with held(folder, "run"):
        assert "Waiting" not in capsys.readouterr().err


def test_a_writer_that_was_replaced_removes_and_commits_no_checkpoint(tmp_path):
    def lost():
        if (tmp_path / "7" / COMMIT_FILE).exists():
            raise InputError("Another run has taken over")

    def save(checkpoints, *steps):
        for step in steps:
            checkpoints.save(step, {"x": jnp.ones(2)})
        checkpoints.wait()

    unaware, aware = Checkpoints(tmp_path), Checkpoints(tmp_path, lost)
    save(Checkpoints(tmp_path), 5, 6)
    save(unaware, 1)
    with pytest.raises(InputError, match="taken over"):
        save(aware, 7)
    with pytest.raises(InputError, match="taken over"):
        save(Checkpoints(tmp_path, lost), 8)
    assert saved_steps(tmp_path) == [1, 5, 6, 7]


def test_protected_checkpoints_stay_and_use_up_none_of_the_newest():
    assert Kept(newest=2, best=[1], protected=[2, 5]).of([1, 2, 3, 4, 5, 6]) == [1, 2, 4, 5, 6]


def test_of_writers_that_start_together_one_wins(folder, monkeypatch):
    create, all_there, all_answered = lease._create, threading.Barrier(4), threading.Barrier(4)
    monkeypatch.setattr(lease, "_create", lambda *args: (all_there.wait(60), create(*args)))

    def wins(_):
        with contextlib.suppress(InputError), held(folder, "run"):
            all_answered.wait(60)
            return True
        all_answered.wait(60)
        return False

    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        assert sum(pool.map(wins, range(4))) == 1


@pytest.mark.parametrize("has_rival", [True, False])
def test_s3s_conflict_is_a_race_that_is_won_or_lost(faults, on_host, has_rival):
    folder, conflicts = at(f"s3://bucket/{uuid.uuid4().hex}"), []

    def conflict(request):
        if "If-None-Match" in request.headers and not conflicts:
            conflicts.append(None)
            if has_rival:
                (folder / ".writer-1").write_bytes(b"rival 0\n")
            return 409, "<Error><Code>ConditionalRequestConflict</Code></Error>"
        return None

    on_host(faults, "rule", conflict)
    refused = pytest.raises(InputError, match="Another run is writing")
    with refused if has_rival else contextlib.nullcontext(), held(folder, "run"):
        pass
    assert conflicts
