"""Folders that earlier releases wrote still resume, report and export."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import stored
import stores
from tiny import assert_close

from jaxrl_llm import Evaluation, Runs, policies
from jaxrl_llm.cli import main
from jaxrl_llm.storage.formats import FORMAT_VERSION, saved_steps
from jaxrl_llm.storage.paths import at


@pytest.fixture(params=range(1, FORMAT_VERSION + 1), ids="format {}".format)
def expected(request, tmp_path, monkeypatch):
    """What the release that wrote the folders found in them. The tests work on a copy."""
    monkeypatch.chdir(
        shutil.copytree(Path(__file__).parents[1] / f"format_{request.param}", tmp_path / "copy")
    )
    return json.loads(Path("expected.json").read_text())


@pytest.mark.parametrize("method", stored.RUNS)
def test_a_run_reports_exports_and_resumes(expected, method):
    import torch
    import transformers

    assert main(["report", method, "--out", "page.html"]) == 0
    assert "grad_norm" in Path("page.html").read_text()
    assert main(["export", method, "exported"]) == 0
    model = transformers.AutoModelForCausalLM.from_pretrained("exported")
    logits = model(torch.tensor(stored.PROBE.tokens.tolist())).logits[0, -1, :8]
    assert_close(logits.detach().numpy(), np.array(expected[method]))

    before = Path(method, "metrics.jsonl").read_text()
    run = stored.run(method, 3)
    assert Path(method, "metrics.jsonl").read_text().startswith(before)
    assert run.metrics["step"].tolist() == [1, 2, 3]
    assert not list(Path(method).glob("earlier-logs-*"))
    assert 0 < np.abs(stored.logits(run.policy) - expected[method]).max() < 0.2
    assert method != "dcpo" or run.state.visits.sum() == 6


def test_a_sweep_loads_and_resumes(expected):
    before = Runs.load("sweep").metrics
    assert before["reward"].values.tolist() == expected["sweep"]
    after = stored.swept(3).metrics
    assert after.sizes["step"] == 3
    assert np.array_equal(after["step_seconds"][..., :2], before["step_seconds"])


@pytest.mark.parametrize("expected", range(2, FORMAT_VERSION + 1), indirect=True)
def test_a_lane_loads_reports_and_resumes(expected):
    lane = policies.language_model("lanes:seed=1", dtype="float32")
    assert_close(stored.logits(lane), np.array(expected["lane"]))
    assert main(["report", "lanes:best", "--out", "page.html"]) == 0
    assert stored.lanes(3).metrics["eval_step"].values.tolist() == [0, 1, 2, 3]


def test_an_evaluation_loads(expected):
    assert Evaluation.load("evaluation").scores["avg@2"].mean == expected["evaluation"]


def test_folders_that_were_copied_to_a_bucket_resume_there_as_they_do_locally(expected, bucket):
    stores.copy(Path.cwd(), bucket)
    there, here = stored.run("dcpo", 3, f"{bucket}/dcpo"), stored.run("dcpo", 3)
    assert_close((there.state, there.policy.params), (here.state, here.policy.params), 0)
    assert np.array_equal(*(x.metrics["step_seconds"][:2] for x in (there, here)))
    assert saved_steps(at(bucket) / "dcpo/checkpoints") == [2, 3]
    assert Runs.load(f"{bucket}/sweep").metrics["reward"].values.tolist() == expected["sweep"]
    assert Evaluation.load(f"{bucket}/evaluation").scores["avg@2"].mean == expected["evaluation"]
