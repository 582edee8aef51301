"""The benchmark and the check of a model at a tiny size, and --profile's trace."""

import gzip
import json
import os
import re
import subprocess
import sys
from pathlib import Path

import jax
import pytest
import tiny

from jaxrl_llm.cli import main

EXPERIMENTS = Path(__file__).parents[2] / "experiments/speed"


def test_the_benchmark_runs_on_random_weights_in_bfloat16(tmp_path):
    command = [EXPERIMENTS / "benchmark.py", "tiny", "--systems", "jaxrl_llm", "--steps", "2"]
    command += ["--out", tmp_path / "results.jsonl"]
    said = subprocess.check_output(
        [sys.executable, *command], text=True, env=os.environ | {"JAX_NUM_CPU_DEVICES": "1"}
    )
    assert re.search(r"jaxrl_llm: [\d.]+ s a step .* Responses of 8 tokens", said)
    assert re.search(r"update \d+% of the arithmetic", said)
    assert re.search(r"`plan`'s floors: sampling [\d.]+ s \([+-]\d+%\)", said)


def test_the_benchmark_keeps_each_result_of_a_job_on_data(tmp_path):
    problems, out = tmp_path / "problems.jsonl", tmp_path / "results.jsonl"
    rows = [{"question": f"{i} + 1?", "answer": f"Add one.\n#### {i + 1}"} for i in range(3)]
    problems.write_text("\n".join(map(json.dumps, rows)))
    command = [EXPERIMENTS / "benchmark.py", "grade", "--systems", "jaxrl_llm", "--prompts", "10"]
    subprocess.check_call([sys.executable, *command, "--maths", problems, "--out", out])
    (line,) = map(json.loads, out.read_text().splitlines())
    assert line["case"]["changes"] == {"prompts": 10}
    assert line["figures"]["accuracy"] == 0.5  # every second solution is another problem's


def test_the_benchmarks_table_has_the_newest_time_of_the_fastest_peer_for_each_token(tmp_path):
    import results

    case = {"workload": "chat", "size": "small", "command": False, "changes": {}}
    times = [("lookup", 1, 100), ("jaxrl_llm", 2, 100), ("transformers", 6, 150), ("lookup", 5, 50)]
    for system, step, length in times:
        figures = {"step": step, "first": 9, "length": length, "memory": 1}
        results.append(tmp_path / "results.jsonl", case, system, figures)
    assert results.table(tmp_path / "results.jsonl").splitlines()[2:] == [
        "| `chat` for 4 turns, of up to 96 tokens | 2 | 9 | 1.0 GB "
        "| transformers | 6 | 1.0 GB | **2.0** |"
    ]


def test_the_benchmarks_arithmetic_is_the_compilers(monkeypatch, tmp_path):
    """One layer, since the compiler counts a loop's body once."""
    monkeypatch.syspath_prepend(EXPERIMENTS)
    import workloads

    from jaxrl_llm import Rollout, policies

    monkeypatch.setitem(
        workloads.SHAPES, "wide", workloads._shape(*workloads._QWEN2, 512, 256, 1024, 1, 4, 2)
    )
    folder, work = workloads.model_folder("wide", tmp_path), workloads.Workload("", 1, 4, 40, 16)
    tokens = jax.numpy.ones((1, 4, 16), int)
    rollout = Rollout(tiny.prompts([1] * 40), tokens, tokens > 0, None, None)
    compiled = tiny.score.lower(policies.language_model(folder), rollout).cost_analysis()
    need = workloads.Arithmetic.of(work, workloads.config_of("wide"), [40], 16)
    assert need.forward_flops == pytest.approx(compiled["flops"], rel=0.03)


@pytest.mark.parametrize(("scale", "status"), [(1.0, 0), (1.01, 1)], ids=["same", "other"])
def test_parity_passes_only_if_transformers_agrees(monkeypatch, on_host, capsys, scale, status):
    monkeypatch.syspath_prepend(EXPERIMENTS)
    import parity

    their_logp = parity.their_logp
    on_host(parity, "their_logp", lambda *x: scale * their_logp(*x))
    assert parity.main(str(Path(__file__).parents[1] / "format_1/model")) == status
    errors = [float(x) for x in re.findall(r": (\S+)", capsys.readouterr().out)]
    assert errors[2] == pytest.approx(1 - 1 / scale, abs=2e-4)


def test_profile_traces_the_second_step_and_changes_nothing(tmp_path):
    for name, flags in (("plain", []), ("traced", ["--profile"])):
        words = ["train", "--task", "bandit", "--steps", "30", "--mesh", "data=1", *flags]
        assert main([*words, "--out", str(tmp_path / name)]) == 0
    plain, traced = (
        [tiny.untimed(json.loads(x)) for x in (path / "metrics.jsonl").read_text().splitlines()]
        for path in (tmp_path / "plain", tmp_path / "traced")
    )
    assert plain == traced
    (trace,) = tmp_path.glob("*/profile/plugins/profile/*/perfetto_trace.json.gz")
    events = json.loads(gzip.decompress(trace.read_bytes()))["traceEvents"]
    assert any(x.get("args", {}).get("hlo_module") == "jit_run" for x in events)
    assert not any("backend_compile" in x.get("name", "") for x in events)
