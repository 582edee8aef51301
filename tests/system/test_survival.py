"""Runs that are stopped, killed, short of disk, or spread over two processes."""

import concurrent.futures
import errno
import json
import os
import re
import shutil
import signal
import subprocess
import sys
import time
import types
from pathlib import Path

import jax
import machines
import numpy as np
import pytest
import stores
import tiny
from orbax.checkpoint._src.handlers.base_pytree_checkpoint_handler import (
    BasePyTreeCheckpointHandler,
)
from tiny import ONE, FirstToken, assert_close, untimed

from jaxrl_llm import InputError, Outage, policies, sweep, tasks, train
from jaxrl_llm.cli import main
from jaxrl_llm.errors import Terminated
from jaxrl_llm.run import loop, record
from jaxrl_llm.storage import checkpoints
from jaxrl_llm.storage.checkpoints import Checkpoints
from jaxrl_llm.storage.formats import saved_steps

ROOT = Path(__file__).parents[2]
REWARD = """
def low(completion_ids, number):
    with open("graded.txt", "a") as file:
        print(*sorted(set(number)), file=file)
    return [sum(ids) / 261 / len(ids) for ids in completion_ids]
"""


def run(out, steps=4, **options):
    options = {"lr": 0.1, "mesh": ONE, "progress": False, "checkpoint_every": 1} | options
    return train("dcpo", tiny.table(), FirstToken(size=8), steps=steps, out=out, **options)


def logged(out):
    path = Path(out, "metrics.jsonl")
    return [json.loads(x) for x in path.read_text().split("\n")[:-1]] if path.exists() else []


@pytest.mark.parametrize("flags", ["--kills 2", "--kills 1 --store s3 --hosts 2 --fail-share 0.1"])
def test_killed_runs_end_with_the_weights_of_an_unbroken_one(flags):
    if "s3" in flags and not stores.is_isolated():
        pytest.skip("needs network namespaces")
    said = subprocess.check_output(
        [sys.executable, ROOT / "experiments/reliability/kills.py", *flags.split()]
    )
    assert re.search(rb"all [1-9]\d* arrays and [1-9]\d* lines .* equal the unbroken run's", said)


def test_a_checkpoint_is_saved_when_its_time_is_up(tmp_path, on_host):
    """Here each step takes four minutes."""
    now = [0.0]
    clock = types.SimpleNamespace(monotonic=lambda: now[0])
    on_host(loop, "time", clock)
    on_host(record, "time", clock)

    def tick(step, metrics):
        now[0] += 240

    run(tmp_path, 12, checkpoint_every=5, keep_checkpoints=9, callbacks=[tick])
    assert saved_steps(tmp_path / "checkpoints") == [4, 5, 8, 10, 12]


@pytest.mark.parametrize(
    ("number", "raised"),
    [(signal.SIGTERM, Terminated), (signal.SIGINT, KeyboardInterrupt), (signal.SIGINT, Outage)],
)
def test_a_signal_or_an_outage_saves_the_last_step_of_a_run_or_a_sweep(
    model_folder, tmp_path, number, raised
):
    """The run stops on an epoch's boundary."""
    policy, calls = policies.language_model(model_folder, max_new_tokens=2, lora_rank=1), []

    def low(completion_ids):
        calls.append(None)
        if len(calls) == 3 and raised is Outage:
            raise Outage("Cannot reach the judge.")
        if len(calls) == 3:
            os.kill(os.getpid(), number)
        return [ids[0] / 261 for ids in completion_ids]

    def go(out):
        task, options = (
            tasks.TextTask([{"prompt": x} for x in "ABCD"], [low]),
            {"steps": 4, "prompts": 2, "group": 2, "out": out, "progress": False},
        )
        if number == signal.SIGINT:
            runs = sweep("rloo", policy, task, grid={"lr": [0.01]}, **options)
            return runs.policy().params, runs.metrics["grad_norm"].values
        result = train("dcpo", policy, task, lr=0.01, mesh=ONE, **options)
        return result.policy.params, result.state, untimed(result.metrics)

    handler = signal.getsignal(number)
    with pytest.raises(raised) as caught:
        go(tmp_path)
    assert ("Every finished step, up to 2, is saved" in str(caught.value)) == (raised is Outage)
    assert signal.getsignal(number) == handler
    assert [x.name for x in tmp_path.glob("**/checkpoints/[0-9]")] == ["2"]
    resumed = go(tmp_path)
    assert len(calls) == 5
    assert_close(resumed, go(None), 0)


def test_a_sweep_resumes_in_its_own_chunks_and_can_be_extended(tmp_path):
    def go(steps, **options):
        grid = {"lr": [0.1, 0.2, 0.3]}
        return sweep(
            "dcpo",
            tiny.table(),
            FirstToken(size=8),
            steps=steps,
            grid=grid,
            progress=False,
            **options,
        )

    go(3, out=tmp_path, max_lanes=2)
    longer, whole = go(5, out=tmp_path), go(5, max_lanes=2)
    assert sorted(x.name for x in (tmp_path / "lanes").glob("[0-9]*")) == ["1", "2"]
    assert_close(longer.metrics["grad_norm"].values, whole.metrics["grad_norm"].values, 0)
    assert_close(longer.policy(lr=0.3).params, whole.policy(lr=0.3).params, 0)
    with pytest.raises(InputError, match="already holds 5 steps"):
        go(4, out=tmp_path)


@pytest.mark.parametrize("part", ["checkpoint", "log"])
def test_a_failed_write_fails_the_run_and_leaves_the_last_checkpoint(tmp_path, monkeypatch, part):
    def full(*args, **options):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    run(tmp_path, 3)
    with monkeypatch.context() as patch:
        if part == "checkpoint":  # in the background, once the arrays are written
            patch.setattr(BasePyTreeCheckpointHandler, "finalize", full)
        else:
            original = Path.open
            patch.setattr(
                Path,
                "open",
                lambda x, mode="r", *a, **k: (full if mode == "a" else original)(x, mode, *a, **k),
            )
        with pytest.raises(InputError, match=r"Cannot write .*No space left"):
            run(tmp_path, 4)
    assert saved_steps(tmp_path / "checkpoints") == [2, 3]
    assert_close(run(tmp_path, 6).policy.params, run(None, 6).policy.params, 0)
    assert [line["step"] for line in logged(tmp_path)] == [1, 2, 3, 4, 5, 6]
    assert sorted(x.name for x in (tmp_path / "checkpoints").iterdir()) == ["5", "6"]


@pytest.mark.parametrize("can_rename", [True, False])
def test_a_checkpoint_that_has_lost_its_commit_file_is_set_aside(
    tmp_path, capsys, request, can_rename
):
    def files(folder):
        return {x.relative_to(folder): x.read_bytes() for x in folder.rglob("*") if x.is_file()}

    if not can_rename:
        request.addfinalizer(stores.refuse_folder_renames())
    for copy in (1, 2):
        run(tmp_path, 2)
        for commit in tmp_path.glob("checkpoints/*/commit_success.txt"):
            commit.unlink()
        before = files(tmp_path / "checkpoints")
        run(tmp_path, 1)
        assert files(tmp_path / f"earlier-checkpoints-{copy}") == before != {}
        assert f"earlier-checkpoints-{copy}/2" in capsys.readouterr().err


@pytest.mark.parametrize("during", ["write", "removal"])
def test_what_kills_leave_does_not_pile_up(tmp_path, monkeypatch, during):
    def killed(*args, **options):
        raise OSError("killed")

    def save(*steps):
        saved = Checkpoints(tmp_path / "checkpoints")
        with monkeypatch.context() as patch:
            if len(steps) == 1 and during == "write":
                patch.setattr(BasePyTreeCheckpointHandler, "finalize", killed)
            elif len(steps) == 1:
                patch.setattr(checkpoints, "remove_tree", killed)
            for step in steps:
                saved.save(step, {"x": jax.numpy.ones(2)})
            try:
                saved.wait()
            finally:  # a real kill would also end the thread in which orbax writes its metadata
                saved._checkpointer._metadata_store.wait_until_finished()

    save(1, 2)
    for step in (3, 4):
        with pytest.raises(InputError, match="killed"):
            save(step)
        assert len(list(tmp_path.glob("*/[0-9]"))) == 3
    save(5, 6)
    assert sorted(str(x.relative_to(tmp_path)) for x in tmp_path.glob("*/*")) == [
        "checkpoints/5",
        "checkpoints/6",
    ]


def test_a_report_replaces_a_report_and_no_other_file(tmp_path):
    run(tmp_path / "run", 1)
    page, words = tmp_path / "page.html", ["report", str(tmp_path / "run"), "--out"]
    page.write_text(mine := "<!doctype html>\n<title>My thesis</title>")
    assert main([*words, str(page)]) == 2
    assert page.read_text() == mine
    shutil.copy(ROOT / "tests/format_1/dcpo/report.html", page)
    assert [main([*words, str(page)]) for _ in range(2)] == [0, 0]
    assert "dcpo on text" not in page.read_text()


def test_a_damaged_or_newer_checkpoint_is_named(tmp_path):
    run(tmp_path, 2)
    metadata = tmp_path / "checkpoints/2/_CHECKPOINT_METADATA"
    original = metadata.read_text()
    metadata.write_text(original.replace('"format_version": 2', '"format_version": 3'))
    with pytest.raises(InputError, match="checkpoints/2 has format version 3"):
        run(tmp_path)
    metadata.write_text(original)
    metadata.write_text(re.sub(r"""("\['params'\]": \d+)""", r"\g<1>1", original))
    with pytest.raises(InputError, match=r"damaged .*\['params'\] is not what was saved"):
        run(tmp_path)
    metadata.write_text(original)
    for file in tmp_path.glob("checkpoints/2/**/d/*"):
        file.write_bytes(file.read_bytes()[:20])
    with pytest.raises(InputError, match="checkpoints/2 is damaged"):
        run(tmp_path)
    shutil.move(tmp_path / "checkpoints/2", tmp_path / "moved")
    assert_close(run(tmp_path).policy.params, run(None).policy.params, 0)


def test_two_processes_match_one_and_restart_after_one_is_killed(
    model_folder, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    Path("my.py").write_text(REWARD)
    Path("data.jsonl").write_text(
        "".join(f'{{"prompt": "Q{i}", "number": {i}}}\n' for i in range(8))
    )
    Path("held.jsonl").write_text(Path("data.jsonl").read_text().replace("Q", "R"))
    words = (
        f"train bnpo --model {model_folder} --data {tmp_path}/data.jsonl --max-new-tokens 4 "
        f"--reward {tmp_path}/my.py:low --held-out {tmp_path}/held.jsonl --lr 1e-3 --group 4 "
        "--checkpoint-every 2"
    ).split()

    def start(steps):
        more = f"--mesh fsdp=2,tensor=2 --steps {steps} --out {tmp_path}/two".split()
        return machines.start(tmp_path, [*words, *more], 2, env={"JAX_NUM_CPU_DEVICES": "2"})

    hosts = start(10_000)
    while len(logged("two")) < 5 and all(x.is_running for x in hosts):
        time.sleep(0.01)
    hosts[1].process.kill()
    status, said = machines.statuses(hosts, seconds=200)[0], hosts[0].printed
    assert len(logged("two")) >= 5, said
    assert status == 42
    assert re.search("Error: lost (host 1|another host)", said)
    steps = len(logged("two")) + 2
    said = machines.finish(start(steps))
    assert "Resuming two after step" in said[0]
    assert "step" not in said[1]
    assert main([*words, "--mesh", "data=1", "--steps", str(steps), "--out", "one"]) == 0
    for name in ("step", "reward", "grad_norm", "bnpo/alpha", "bnpo/variance"):
        assert_close(*(np.array([x[name] for x in logged(out)]) for out in ("two", "one")), 1e-3)
    assert_close(*(policies.language_model(out).params for out in ("two", "one")), 1e-4)
    first, second, alone = (
        Path(home, "graded.txt").read_text().splitlines()[1].split() for home in "01."
    )
    assert (len(first), sorted(first + second)) == (2, alone)


def test_a_failed_write_is_noticed_before_the_next_save(tmp_path, monkeypatch):
    def full(*args, **options):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(BasePyTreeCheckpointHandler, "finalize", full)
    saved = Checkpoints(tmp_path)
    saved.save(1, {"x": jax.numpy.ones(2)})
    concurrent.futures.wait([saved._write])
    with pytest.raises(InputError, match="No space left"):
        saved.check()


def test_a_full_disk_gives_its_message_and_no_traceback(tmp_path):
    """A limit on the size of files makes the checkpoint's writes fail, as a full disk does."""
    code = """
import resource, signal, sys
import jax.numpy as jnp, jax
from jaxrl_llm import InputError
from jaxrl_llm.storage.checkpoints import Checkpoints
from pathlib import Path

jax.config.update("jax_enable_compilation_cache", False)
signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
checkpoints = Checkpoints(Path(sys.argv[1]))
resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000))
try:
    checkpoints.save(1, {str(i): jax.random.normal(jax.random.key(i), (9999,)) for i in range(40)})
    checkpoints.wait()
except InputError as error:
    print(error)
"""
    result = subprocess.run([sys.executable, "-c", code, tmp_path], capture_output=True, text=True)
    assert "Cannot write a checkpoint" in result.stdout
    assert "Traceback" not in result.stderr
