"""The scripts behind docs/findings.md, their tables, and their estimators."""

import re
import runpy
import shutil
import sys
from pathlib import Path

import bnpo_language
import bvpo_traces
import jax
import numpy as np
import pandas as pd
import pytest
import study_results
import sums_model
from jax.flatten_util import ravel_pytree
from study import Study

ROOT = Path(__file__).parents[2]
RESULTS = ROOT / "experiments/papers/results"
PAGE = (ROOT / "docs/findings.md").read_text()
FINDINGS = sorted({*re.findall(r"python experiments/papers/(\w+)\.py", PAGE)})


@pytest.fixture
def study_output(on_host, tmp_path, capsys):
    """Runs a script, checks its plot, and returns what it printed."""

    def run(name, *flags):
        on_host(sys, "argv", [name, "--out", str(tmp_path), *map(str, flags)])
        runpy.run_path(str(ROOT / "experiments/papers" / f"{name}.py"), run_name="__main__")
        printed = capsys.readouterr().out
        assert re.search(r"\d\.\d", printed)
        assert not re.search(r"\b(nan|inf|Warning)\b", printed)
        assert (tmp_path / f"{name}.png").stat().st_size > 5000
        return printed

    return run


def test_every_study_has_its_finding_and_its_plot():
    scripts = {x.stem for x in ROOT.glob("experiments/papers/*.py") if "run(main)" in x.read_text()}
    assert set(FINDINGS) == scripts == {x.stem for x in ROOT.glob("docs/plots/*.png")}


@pytest.mark.parametrize("name", FINDINGS)
def test_a_study_finds_its_result_and_draws_its_plot(
    name, study_output, model_folder, tmp_path, on_host
):
    """A tiny model stands in for SmolLM2. It cannot add, so an even length counts as right."""
    on_host(sums_model, "right_sum", lambda texts, *_: [len(x) % 2 == 0 for x in texts])
    printed = study_output(name, "--quick", "--model", model_folder, "--runs", tmp_path / "runs")
    if name not in study_results.FROM_TABLES:
        study_results.check_quick(name, printed)


@pytest.mark.parametrize("name", study_results.FROM_TABLES)
def test_a_long_study_redraws_from_its_tables_alone(name, study_output, tmp_path, monkeypatch):
    results = shutil.copytree(RESULTS, tmp_path / "results")
    monkeypatch.setattr("jaxrl_llm.tasks.toys.running_sum.RunningSum.policy", None)
    flags = "--results", results, "--model", tmp_path / "none", "--runs", tmp_path
    study_results.check_redrawn(name, study_output(name, *flags), PAGE)
    assert all(x.read_bytes() == (RESULTS / x.name).read_bytes() for x in results.iterdir())


def test_a_table_resumes_after_its_last_whole_case(tmp_path):
    cases, measured = [{"lr": x, "name": "a, λ"} for x in (1e-6, 0.25, 3)], []

    def measure(lr, name):
        measured.append(lr)
        yield {"score": lr / 3}
        if len(measured) == 2:
            raise KeyboardInterrupt
        yield {"score": -lr}

    with pytest.raises(KeyboardInterrupt):
        Study(results=tmp_path).table("rates", measure, cases)
    table = Study(results=tmp_path).table("rates", measure, cases)
    assert measured == [1e-6, 0.25, 0.25, 3]
    assert table["score"].tolist() == pytest.approx([1e-6 / 3, -1e-6, 1 / 12, -0.25, 1, -3], 1e-4)
    pd.testing.assert_frame_equal(table, Study(results=tmp_path).table("rates", None, cases))

    before = (tmp_path / "rates.csv").read_bytes()
    quick = Study(quick=True, results=tmp_path).table("rates", lambda **_: [{"score": 7}], cases)
    assert quick["score"].tolist() == [7, 7, 7]
    assert (tmp_path / "rates.csv").read_bytes() == before


def test_sketches_keep_the_inner_products_of_gradients(model_folder, monkeypatch):
    monkeypatch.setattr(bnpo_language, "SKETCH", 4096)  # far fewer than the model has weights
    policy, rng = sums_model.load(str(model_folder)), np.random.default_rng(0)
    group = jax.jit(lambda x: x.sample(policy.encode(["1 + 1"]), jax.random.key(0), 2))(policy)
    signs = jax.tree.map(lambda x: rng.choice([-1, 1], x.shape), policy.params)
    sums = jax.jit(jax.jacrev(lambda w: policy.replace(params=w).score(group).logp.sum(-1)[0]))
    each = jax.vmap(lambda x: ravel_pytree(x)[0])(sums(policy.params))
    weights = np.float32([[1, 0], [1, 1], [-1, 2]])
    exact = weights @ each / 2
    found = np.stack([bnpo_language.sketched_gradient(policy, group, x, signs) for x in weights])
    assert exact.shape[1] > 2 * 4096
    lengths = np.linalg.norm(exact, axis=1)
    assert np.abs((found @ found.T - exact @ exact.T) / np.outer(lengths, lengths)).max() < 0.1


def test_the_noise_interval_covers_a_known_value():
    """Gradients of mean length 1, with a variance of 0.2 in each of 50 directions."""
    rng, found = np.random.default_rng(0), []
    for _ in range(200):
        gradients = np.eye(50)[0] + rng.normal(0, 0.2**0.5, (64, 50))
        products = gradients @ gradients.T
        rows = {"square": products.diagonal(), "others": products.sum(1) - products.diagonal()}
        found.append(bnpo_language.jackknife(bnpo_language.log_noise(pd.DataFrame(rows))))
    estimate, low, high = np.transpose(found)
    assert estimate.mean() == pytest.approx(10, rel=0.05)
    assert 0.9 <= ((low < 10) & (high > 10)).mean() <= 0.99


def test_the_mixed_gradients_error_has_its_closed_form():
    """With traces the mean is the target and the variance 4. Without, the gradient is constant."""
    trace = np.array([1.0, 0]) + np.random.default_rng(0).normal(0, 2**0.5, (3, 50_000, 2))
    empty = np.broadcast_to([0, 1.0], trace.shape)
    found = pd.DataFrame(bvpo_traces.errors(trace, empty)).groupby("alpha").mean()
    a = found.index.to_numpy()
    assert found["variance"].tolist() == pytest.approx(4 * a**2, abs=0.06)
    assert found["error"].tolist() == pytest.approx(4 * a**2 + 2 * (1 - a) ** 2, abs=0.06)
    least = 1 - a**2 / (5 * a**2 + (1 - a) ** 2)
    assert found["rescaled_error"].tolist() == pytest.approx(least, abs=0.01)


def test_the_count_of_clipped_tokens_is_each_methods_own():
    table = pd.read_csv(RESULTS / "dcpo_language.csv")
    for method, bounds in (("grpo", "fixed"), ("dcpo", "dynamic")):
        rows = table[table["method"] == method]
        assert rows["clipped"].any()
        assert rows["clipped"].tolist() == rows.filter(like=bounds).sum(axis=1).tolist()
