"""Buckets that go away and come back. Judges and the Hub have their cases in tests/unit."""

import asyncio
import io
import logging
import os
import re
import signal
import threading
import types
import uuid
from pathlib import Path

import botocore.retryhandler
import fsspec
import gcsfs
import jax.numpy as jnp
import machines
import pyarrow.parquet
import pytest
import stores
import tiny
from etils.epath.backend import fsspec_backend
from orbax.checkpoint._src.path import gcs_utils
from outages import back_once_noticed, shorten_waits
from tiny import ONE, FirstToken, assert_close

from jaxrl_llm import InputError, Outage, _outages, train
from jaxrl_llm.cli import main
from jaxrl_llm.errors import Terminated
from jaxrl_llm.evaluation import answering
from jaxrl_llm.hosts import stopping
from jaxrl_llm.storage import array_store, lease, paths
from jaxrl_llm.storage.checkpoints import Checkpoints, Saved
from jaxrl_llm.storage.formats import read_lines, saved_steps
from jaxrl_llm.storage.outputs import Output, held
from jaxrl_llm.storage.paths import at, filesystem
from jaxrl_llm.storage.s3_files import S3FileSystem

DATA = "".join(f'{{"prompt": "Q{i}", "answer": "{i}"}}\n' for i in range(6))
on_s3 = pytest.mark.parametrize("bucket", ["s3"], indirect=True)


@pytest.fixture
def server(bucket, faults, monkeypatch, on_host):
    shorten_waits(monkeypatch)
    # The clients' own pauses, of a second or so.
    on_host(gcsfs.retry, "asyncio", types.SimpleNamespace(sleep=lambda _: asyncio.sleep(0)))
    on_host(botocore.retryhandler, "random", types.SimpleNamespace(random=lambda: 0.001))
    on_host(array_store, "WATCH_SECONDS", 0.2)
    yield faults.servers[bucket[:2]]
    stores.come_back(faults.servers[bucket[:2]])


def run(out, steps, **options):
    options = {"lr": 0.1, "mesh": ONE, "progress": False, "checkpoint_every": 2} | options
    return train("dcpo", tiny.table(), FirstToken(size=8), steps=steps, out=out, **options)


def leave_before(on_host, owner, name, server, comes_back=True):
    """Have the server go away at the next call of a function."""
    usual, calls = getattr(owner, name), []

    def leaving(*args, **options):
        calls.append(None)
        if len(calls) == 1:
            stores.go_away(server)
            if comes_back:
                back_once_noticed(server)
        return usual(*args, **options)

    on_host(owner, name, leaving)


def test_a_run_outlasts_outages_between_steps_and_within_a_save_and_a_restore(
    bucket, server, on_host, capsys
):
    from orbax.checkpoint._src.serialization import tensorstore_utils

    def leave(step, metrics):
        if step == 1:
            stores.go_away(server)
            back_once_noticed(server)
        if step == 3:
            leave_before(on_host, tensorstore_utils, "build_kvstore_tspec", server)

    run(bucket, 4, callbacks=[leave])
    assert capsys.readouterr().err.count(f"Waiting for the bucket {bucket[:2]}://bucket (") == 2
    leave_before(on_host, Saved, "restore", server)
    assert_close(run(bucket, 5).policy.params, run(None, 5).policy.params, 0)
    assert "Waiting for the bucket" in capsys.readouterr().err
    assert [x["step"] for x in read_lines(at(bucket) / "metrics.jsonl")] == [1, 2, 3, 4, 5]


def test_a_bucket_that_stays_down_is_not_taken_for_empty_and_the_run_says_what_is_saved(
    bucket, server, on_host, monkeypatch
):
    monkeypatch.setenv(_outages.MINUTES_VARIABLE, "0")
    on_host(lease, "SILENT_SECONDS", 0)
    run(bucket, 2)
    with pytest.raises(Outage, match=r"Cannot reach the bucket.* is of step 2, so 2 finished step"):
        run(bucket, 6, callbacks=[lambda step, _: stores.go_away(server)])
    with pytest.raises(Outage):
        saved_steps(at(bucket) / "checkpoints")
    assert main(f"train --task bandit --out {bucket}".split()) == 42
    stores.come_back(server)
    assert_close(run(bucket, 4).policy.params, run(None, 4).policy.params, 0)


@on_s3
@pytest.mark.parametrize(
    ("number", "raised"), [(signal.SIGTERM, Terminated), (signal.SIGINT, KeyboardInterrupt)]
)
def test_a_signal_cuts_the_wait_short(bucket, server, on_host, monkeypatch, capsys, number, raised):
    monkeypatch.setenv(_outages.MINUTES_VARIABLE, "1000")
    on_host(stopping, "OUTAGE_SECONDS", 0.1)
    on_host(_outages, "_remind", lambda *_: once.acquire(False) and stop())
    once, stop = threading.Lock(), lambda: os.kill(os.getpid(), number)
    with pytest.raises(KeyboardInterrupt) as caught:
        run(bucket, 4, callbacks=[lambda step, _: stores.go_away(server)])
    assert type(caught.value) is raised
    assert "There is no checkpoint, so 2 finished step(s)" in capsys.readouterr().err


@on_s3
def test_a_write_that_waited_is_not_sent_if_the_folder_was_taken_over(
    bucket, faults, server, on_host
):
    on_host(lease, "BEAT_SECONDS", 0.01)
    folder, is_cut_off = at(bucket), threading.Event()

    def cut_off(request):
        if request.path.endswith("metrics.jsonl") and not is_cut_off.is_set():
            is_cut_off.set()
            (folder / ".writer-2").write_bytes(b"rival 0\n")
        if request.method == "PUT" and request.path.endswith("metrics.jsonl"):
            failures.append(None)
            return (503, "") if len(failures) <= 4 else None
        return None

    failures = []
    with held(folder, "run") as output:
        (output.local / "metrics.jsonl").write_text("stale")
        on_host(faults, "rule", cut_off)
        with pytest.raises(InputError, match="Another run has taken over"):
            output.upload()
    assert not (folder / "metrics.jsonl").exists()


def test_a_file_that_is_being_read_outlasts_an_outage(bucket, server, on_host):
    content = os.urandom(5000)
    (at(bucket) / "file").write_bytes(content)
    on_host(paths, "_BLOCK_BYTES", 1000)
    with (at(bucket) / "file").open() as file:
        start = file.read(500)
        stores.go_away(server)
        back_once_noticed(server)
        assert start + file.read(2000) + file.read() == content

    pyarrow.parquet.write_table(pyarrow.table({"x": range(999)}), table := io.BytesIO())
    (at(bucket) / "file").write_bytes(table.getvalue())
    with (at(bucket) / "file").open() as file:
        assert pyarrow.parquet.ParquetFile(file).read(use_threads=False)["x"][998].as_py() == 998


def test_a_certificate_not_trusted_is_not_waited_for(faults, tmp_path, on_host, monkeypatch):
    from werkzeug.serving import make_ssl_devcert

    monkeypatch.setenv(_outages.MINUTES_VARIABLE, "0")
    server = stores.s3_server(faults, make_ssl_devcert(str(tmp_path / "key"), host="127.0.0.1"))
    stores.serve(server)
    client = S3FileSystem(endpoint_url=f"https://127.0.0.1:{server.server_port}")
    file = at("s3://bucket/file")
    on_host(paths, "filesystem", lambda scheme: client)
    with pytest.raises(InputError, match="SSL") as caught:
        file.exists()
    stores.go_away(server)
    assert not isinstance(caught.value, Outage)


@on_s3
def test_an_evaluation_keeps_its_completions_when_its_bucket_stays_down(
    bucket, server, model_folder, tmp_path, on_host, monkeypatch, capsys
):
    monkeypatch.setenv(_outages.MINUTES_VARIABLE, "0")
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    (tmp_path / "data.jsonl").write_text(DATA)
    on_host(Output, "upload_if_due", lambda self: None)
    leave_before(on_host, answering.Answering, "answer", server, comes_back=False)
    words = f"eval --model {model_folder} --data {tmp_path}/data.jsonl --max-new-tokens 4".split()
    assert main([*words, "--out", bucket]) == 42
    copy = re.search(r"All of them are in (\S+)", capsys.readouterr().err)[1]
    on_host(answering.Answering, "answer", None)  # so nothing can be sampled again
    assert main([*words, "--out", copy]) == 0
    assert len(read_lines(Path(copy, "graded.jsonl"))) == 6


@on_s3
def test_two_hosts_both_exit_to_be_restarted_if_the_bucket_goes_during_a_save(
    bucket, faults, server, on_host, tmp_path
):
    def leave(request):
        if "/checkpoints/4/" in request.path and "ocdbt" in request.path and once.acquire(False):
            stores.go_away(server)

    once = threading.Lock()
    on_host(faults, "rule", leave)
    words = f"train grpo --task bandit --steps 99 --checkpoint-every 2 --out {bucket}".split()
    hosts = machines.start(tmp_path, words, 2, env={_outages.MINUTES_VARIABLE: "0.02"})
    assert machines.statuses(hosts, seconds=200) == [42, 42], [x.printed for x in hosts]
    for host in hosts:
        assert re.search("Cannot reach the bucket.* is of step 2", host.printed), host.printed
        assert "Traceback" not in host.printed
    stores.come_back(server)
    assert saved_steps(at(bucket) / "checkpoints") == [2]


def test_our_places_get_the_json_client_and_other_code_keeps_the_default(faults, on_host):
    on_host(gcs_utils, "_get_bucket_info", None)  # which would ask by gRPC
    folder, tree = at(f"gs://bucket/{uuid.uuid4().hex}"), {"x": jnp.ones(2)}
    checkpoints = Checkpoints(folder)
    checkpoints.save(1, tree)
    checkpoints.wait()
    assert_close(Saved(folder).restore(tree), tree, 0)
    assert gcsfs.GCSFileSystem is not gcsfs.core.GCSFileSystem  # as users have it
    assert type(filesystem("gs")).__base__ is gcsfs.core.GCSFileSystem
    assert fsspec_backend.fs("gs://bucket/cache/entry") is filesystem("gs")
    assert fsspec.get_filesystem_class("gs") is gcsfs.GCSFileSystem
    assert "use_listings_cache" not in fsspec.config.conf["gs"]


def test_orbaxs_warnings_are_shown(tmp_path, on_host, caplog):
    from google.api_core.exceptions import Forbidden

    Checkpoints(tmp_path)
    on_host(gcs_utils, "_get_storage_client").side_effect = Forbidden("No")
    with caplog.at_level(logging.WARNING):
        gcs_utils._bucket_info_from_metadata("box")
    assert "Permission denied reading gs://box" in caplog.text
