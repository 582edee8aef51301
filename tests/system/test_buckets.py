"""Every command with its paths in a bucket, against the same command on local folders."""

import hashlib
import json
import os
import re
import signal
import threading
import uuid
from pathlib import Path
from unittest import mock

import machines
import numpy as np
import pytest
import reports
import stores
import tiny
from tiny import ONE, FirstToken, assert_close, untimed

from jaxrl_llm import Evaluation, InputError, Runs, data, report, sweep, train
from jaxrl_llm.cli import main
from jaxrl_llm.evaluation import answering
from jaxrl_llm.report import page
from jaxrl_llm.run.folder import Folder
from jaxrl_llm.storage import paths, s3_access, token_files
from jaxrl_llm.storage.formats import COMMIT_FILE, read_lines, saved_steps
from jaxrl_llm.storage.outputs import Output, held
from jaxrl_llm.storage.paths import at

DATA = "".join(f'{{"prompt": "Q{i}", "answer": "{i}"}}\n' for i in range(6))
REWARD = "def low(completion_ids):\n    return [sum(ids) % 7 / 6 for ids in completion_ids]\n"


def run(out, steps, **options):
    options = {"lr": 0.1, "mesh": ONE, "progress": False, "checkpoint_every": 2} | options
    return train("dcpo", tiny.table(), FirstToken(size=8), steps=steps, out=out, **options)


def logs(folder, name="metrics"):
    return [untimed(line) for line in read_lines(at(folder) / f"{name}.jsonl")]


def commands(place):
    given = f"--data {place}/data.jsonl --reward {place}/my.py:low"
    training = (
        f"train dcpo --model {place}/model {given} --max-new-tokens 4 --lr 0.01 --group 4 "
        f"--mesh data=1 --out {place}/run"
    )
    return [
        f"{training} --steps 2",
        f"train --config {place}/run/config.json --steps 3 --out {place}/run",
        f"report {place}/run --out {place}/page.html",
        f"export {place}/run {place}/exported",
        f"eval --model {place}/run {given} --out {place}/after",
        f"eval --model {place}/exported {given} --max-new-tokens 4 --out {place}/again",
        f"compare {place}/after {place}/ag* --json",
    ]


def prepare(place, model_folder):
    stores.copy(model_folder, f"{place}/model")
    (at(place) / "data.jsonl").write_bytes(DATA.encode())
    (at(place) / "my.py").write_bytes(REWARD.encode())


@pytest.fixture(scope="module")
def local(model_folder, tmp_path_factory):
    place = tmp_path_factory.mktemp("local")
    prepare(place, model_folder)
    assert not any(main(line.split()) for line in commands(place))
    return place


def assert_same(place, local):
    for folder, log in (("run", "metrics"), ("run", "samples"), ("after", "graded")):
        assert logs(f"{place}/{folder}", log) == logs(local / folder, log) != []
    assert logs(f"{place}/again", "graded") == logs(local / "after", "graded")
    weights = "exported/model.safetensors"
    assert (at(place) / weights).read_bytes() == (local / weights).read_bytes()
    for name in ("page.html", "run/report.html"):
        assert "grad_norm" in (at(place) / name).read_text()
    for folder in ("run", "run/checkpoints", "exported", "after"):
        found, wanted = ({x.name for x in (at(root) / folder).iterdir()} for root in (place, local))
        assert found == wanted


def test_each_command_gives_what_it_gives_locally(
    bucket, local, model_folder, tmp_path, monkeypatch, capsys
):
    (tmp_path / "work").mkdir()
    monkeypatch.chdir(tmp_path / "work")
    prepare(bucket, model_folder)
    for line in commands(bucket):
        capsys.readouterr()
        assert main(line.split()) == 0, capsys.readouterr().err
    assert json.loads(capsys.readouterr().out)["difference"] == 0
    assert_same(bucket, local)
    assert Evaluation.load(f"{bucket}/after").scores == Evaluation.load(local / "after").scores
    assert os.listdir() == []


def test_so_does_a_folder_that_refuses_to_rename_folders(local, model_folder, tmp_path, request):
    prepare(tmp_path, model_folder)
    request.addfinalizer(stores.refuse_folder_renames())
    with pytest.raises(OSError, match="not supported"):
        os.rename(tmp_path / "model", tmp_path / "other")
    assert not any(main(line.split()) for line in commands(tmp_path))
    assert_same(tmp_path, local)


def test_a_second_run_on_the_same_prefix_is_refused(bucket):
    def intrude(step, metrics):
        with pytest.raises(InputError, match=f"Another run is writing {bucket}"):
            run(bucket, 2)

    run(bucket, 2, callbacks=[intrude])
    assert logs(bucket) == logs_of_unbroken(2)
    with pytest.raises(InputError, match="holds results with other settings: lr"):
        run(bucket, 2, lr=0.2)


def logs_of_unbroken(steps):
    metrics = untimed(run(None, steps).metrics)
    return [{name: x[i] for name, x in metrics.items()} for i in range(steps)]


def test_half_a_checkpoint_is_never_read_and_later_log_lines_are_not_repeated(bucket):
    run(bucket, 4)
    newest = at(bucket) / "checkpoints/4"
    (newest / COMMIT_FILE).unlink()
    (newest / "left-over").write_bytes(b"")
    assert_close(run(bucket, 5).policy.params, run(None, 5).policy.params, 0)
    assert logs(bucket) == logs_of_unbroken(5)
    assert [x.name for x in (at(bucket) / "checkpoints").iterdir()] == ["4", "5"]
    assert not (newest / "left-over").exists()
    assert (at(bucket) / "earlier-checkpoints-1/4/left-over").exists()


DENIED = 403, "<Error><Code>AccessDenied</Code><Message>Access Denied</Message></Error>"


def test_tokens_are_uploaded_once_and_rewound_and_still_shown_after_resuming(
    bucket, tmp_path, on_host
):
    sent, upload = [], paths.BucketPath.upload
    on_host(
        paths.BucketPath, "upload", lambda self, file: (sent.append(self.name), upload(self, file))
    )
    out = reports.log(f"{bucket}/run", range(1, 6), lag=1)
    reports.log(out, [3], lag=1, resumed_at=2)
    assert [name for name in sent if name.endswith(".npz")] == [f"{i}.npz" for i in "123453"]
    assert [x.name for x in (at(out) / "tokens").iterdir()] == ["1.npz", "2.npz", "3.npz"]
    whole = reports.log(tmp_path / "whole", range(1, 4), lag=1)
    assert report.samples(out, by_token=True).equals(report.samples(whole, by_token=True))
    with held(out, "run") as output:
        folder = Folder(output)
        page.write_file([folder.local], tmp_path / "live.html", True, output.path)
        assert (tmp_path / "live.html").read_text().count('title="#') == 3 * (6 + 3)
        assert token_files.read(folder.set_aside(), 3)
        assert not token_files.read(output.path, 3)


def test_a_run_needs_rights_only_under_its_own_prefix(faults, on_host):
    prefix, changes = f"{uuid.uuid4().hex}/first/", set()

    def policy(request):
        key = request.path.removeprefix("/bucket").removeprefix("/")
        if (key or request.args.get("prefix", "")).startswith(prefix):
            return None
        if "delete" in request.args:  # of several objects, which its body names
            return None
        changes.add(request.method)
        return DENIED

    on_host(faults, "rule", policy)
    out = f"s3://bucket/{prefix}"
    run(out, 2)
    run(out, 6)
    assert saved_steps(at(out) / "checkpoints") == [4, 6]
    assert main(["report", out]) == 0
    assert changes <= {"HEAD", "GET"}
    with pytest.raises(InputError, match="Cannot reach"):
        at("s3://bucket/other").exists()


def test_an_object_that_may_not_be_read_is_not_taken_for_absent(faults, on_host):
    file = at(f"s3://bucket/{uuid.uuid4().hex}/{COMMIT_FILE}")
    file.write_bytes(b"")
    on_host(faults, "rule", lambda request: DENIED if request.method == "HEAD" else None)
    with pytest.raises(InputError, match="Cannot reach"):
        file.exists()


def test_a_bucket_that_tensorstore_cannot_use_is_refused_before_the_first_step(faults, on_host):
    def only_s3fs(request):
        return None if "botocore" in request.headers.get("User-Agent", "") else DENIED

    on_host(faults, "rule", only_s3fs)
    steps = []
    with pytest.raises(InputError, match=r"TensorStore.* cannot use s3://bucket/"):
        run(f"s3://bucket/{uuid.uuid4().hex}", 2, callbacks=[lambda step, _: steps.append(step)])
    assert not steps


def test_checkpoints_are_written_with_sso_and_a_private_certificate(faults, tmp_path):
    from werkzeug.serving import make_ssl_devcert

    role = {"accessKeyId": "FROMSSO", "secretAccessKey": "made-up", "sessionToken": "made-up"}
    own, asked = stores.Faults(), []

    def sso(request):
        if request.path == "/federation/credentials":
            asked.append(None)
            return 200, json.dumps({"roleCredentials": role | {"expiration": 4 * 10**12}})
        return None if "FROMSSO" in request.headers.get("Authorization", "") else DENIED

    own.rule = sso
    certificate = make_ssl_devcert(str(tmp_path / "server"), host="localhost")
    server = stores.s3_server(own, certificate)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    url = f"https://localhost:{server.server_port}"
    cache = tmp_path / ".aws/sso/cache"
    cache.mkdir(parents=True)
    token = {"accessToken": "made-up", "expiresAt": "2096-01-01T00:00:00Z"}
    (cache / f"{hashlib.sha1(url.encode()).hexdigest()}.json").write_text(json.dumps(token))
    (tmp_path / ".aws/config").write_text(
        f"[profile work]\nsso_start_url = {url}\nsso_region = us-east-1\n"
        "sso_account_id = 123456789012\nsso_role_name = writer\n"
    )
    code = f"""
import os, sys
del os.environ["AWS_ACCESS_KEY_ID"], os.environ["AWS_SECRET_ACCESS_KEY"]
os.environ.pop("TENSORSTORE_CA_BUNDLE", None)  # which an earlier test may have set
import jax.numpy as jnp
from jaxrl_llm.storage.checkpoints import Checkpoints, Saved
from jaxrl_llm.storage.paths import at
folder, tree = at("s3://bucket/{uuid.uuid4().hex}"), {{str(i): jnp.ones(2) for i in range(30)}}
checkpoints = Checkpoints(folder)
checkpoints.save(1, tree)
checkpoints.wait()
print(Saved(folder).restore(tree)["7"])
sys.exit()
"""
    env = {"AWS_ENDPOINT_URL": url, "AWS_CA_BUNDLE": certificate[0], "AWS_PROFILE": "work"}
    try:
        machine = machines.Machine(tmp_path, [], env | {"no_proxy": "localhost"}, code)
        assert machines.finish([machine]) == ["[1. 1.]\n"]
    finally:
        server.shutdown()
    assert len(asked) < 15  # and so not once for each array


@pytest.mark.parametrize(
    ("host", "region", "is_named"),
    [
        ("s3.amazonaws.com", "of-the-bucket", False),
        ("s3.us-gov-west-1.amazonaws.com", "of-the-bucket", False),
        ("s3-fips.us-east-2.amazonaws.com", "of-the-client", True),
        ("s3.dualstack.us-east-2.amazonaws.com", "of-the-client", True),
        ("bucket.vpce-1a2b.s3.us-east-2.vpce.amazonaws.com", "of-the-client", True),
    ],
)
def test_tensorstore_is_given_amazons_endpoint_and_region(on_host, host, region, is_named):
    """The client is a stand-in, so nothing is sent."""
    files = mock.Mock()
    files.s3.meta = mock.Mock(endpoint_url=f"https://{host}", region_name="of-the-client")
    files.session.get_config_variable.return_value = None
    files.call_s3.side_effect = refusal = PermissionError()
    refusal.__cause__ = OSError()
    headers = {"x-amz-bucket-region": "of-the-bucket"}
    refusal.__cause__.response = {"ResponseMetadata": {"HTTPHeaders": headers}}
    on_host(paths, "filesystem", lambda scheme: files)
    with mock.patch.dict(os.environ):
        found = s3_access.settings.__wrapped__("box")
    assert found["aws_region"] == region
    assert found.get("endpoint") == (f"https://{host}" if is_named else None)


def test_an_evaluation_that_gets_sigterm_keeps_its_batches(bucket, local, on_host):
    answer, calls = answering.Answering.answer, []

    def signalled(*args, **options):
        calls.append(None)
        if len(calls) == 2:
            os.kill(os.getpid(), signal.SIGTERM)
        return answer(*args, **options)

    on_host(answering.Answering, "answer", signalled)
    on_host(Output, "upload_if_due", lambda self: None)
    line = f"eval --model {local}/run --data {local}/data.jsonl --samples 2 --out {bucket}"
    assert main(line.split()) == 143
    assert len(logs(bucket, "completions")) == 6
    assert not list(at(bucket).glob(".writer-*"))


def test_a_sweep_resumes_and_loads(bucket):
    def go(steps, out):
        options = {"steps": steps, "grid": {"lr": [0.1, 0.2]}, "out": out, "progress": False}
        return sweep("dcpo", tiny.table(), FirstToken(size=8), **options)

    first, longer, whole = go(2, bucket), go(4, bucket), go(4, None)
    assert_close(longer.metrics["grad_norm"].values, whole.metrics["grad_norm"].values, 0)
    stored = Runs.load(bucket).metrics
    assert np.array_equal(stored["step_seconds"][..., :2], first.metrics["step_seconds"])
    assert stored.sizes["step"] == 4


def test_a_trace_goes_to_the_bucket(bucket):
    run(bucket, 3, profile=True)
    assert any(name.endswith(".xplane.pb") for name in (at(bucket) / "profile").versions())


def test_data_is_read_again_when_it_changes(bucket):
    for name in ("train.jsonl", "test.jsonl"):
        (at(bucket) / name).write_bytes(DATA.replace("Q", name).encode())
    assert data.load(bucket, split="test").rows[0]["prompt"] == "test.jsonl0"
    (at(bucket) / "test.jsonl").write_bytes(DATA.replace("Q", "best.jsonl").encode())
    assert data.load(bucket, split="test").rows[0]["prompt"] == "best.jsonl0"


def test_the_compilation_cache_may_lie_in_a_bucket(bucket, tmp_path):
    code = """
import jax, sys
from jaxrl_llm import join_hosts
hits = []
jax.monitoring.register_event_listener(lambda event: hits.append(event.endswith("cache_hits")))
join_hosts()
for _ in range(2):
    jax.clear_caches()
    jax.jit(lambda x: 3 * x)(1.0)
    print(sum(hits))
sys.exit()
"""
    env = {"JAX_COMPILATION_CACHE_DIR": bucket, "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0"}
    assert machines.finish([machines.Machine(tmp_path, [], env, code)]) == ["0\n1\n"]
    assert at(bucket).versions()
    assert os.listdir(tmp_path) == ["printed.txt"]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("report {0}/none", "none"),
        ("export {0}/none out", "none is not a run's folder"),
        ("data {0}/none.jsonl", "none.jsonl"),
        ("eval --model {0}/none --data {0}/data.jsonl", "none"),
        ("train --data none.jsonl --out {1}://no-such-bucket/run", "no-such-bucket"),
        ("train --task bandit --out {0}/data.jsonl", "data.jsonl as a folder"),
        ("train --task bandit --out {0}", "holds other files"),
    ],
)
def test_a_wrong_path_is_named(bucket, tmp_path, monkeypatch, capsys, line, message):
    monkeypatch.chdir(tmp_path)
    (at(bucket) / "data.jsonl").write_bytes(DATA.encode())
    assert main(line.format(bucket, bucket[:2]).split()) == 2
    assert re.search(f"Error: .*{message}", capsys.readouterr().err)
    assert list(at(bucket).versions()) == ["data.jsonl"]


@pytest.mark.parametrize(
    "line",
    [
        "train --out {}",
        "train --model {} --data d.jsonl",
        "train --model m --data {}",
        "train --model m --data d.jsonl --reward {}.py:f",
        "train --config {}.yaml",
        "sweep grpo --task bandit --out {}",
        "eval --model m --data d.jsonl --out {}",
        "export run {}",
        "export {} out",
        "report {}",
        "report run --out {}",
        "compare {} b",
    ],
)
def test_an_unknown_scheme_is_refused_and_makes_no_folder(tmp_path, monkeypatch, capsys, line):
    monkeypatch.chdir(tmp_path)
    assert main(line.format("az://box/name").split()) == 2
    assert "must be local, or start with gs:// or s3://" in capsys.readouterr().err
    assert os.listdir() == []


def test_a_url_survives_pathlib_and_a_trailing_slash():
    assert at(Path("gs://box/runs") / "a") == at("GS://box/runs/a/") == at("gs://box/runs") / "a"
    assert str(at("gs://box/runs/a/")) == "gs://box/runs/a"
    with pytest.raises(InputError, match="gs://BUCKET/NAME"):
        at("gs://box/../a")
