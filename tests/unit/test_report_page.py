"""Which metrics the report's page shows."""

import json
import re

import numpy as np
import pytest
from reports import Page, make

from jaxrl_llm import report


def test_a_monitor_or_a_reward_that_is_always_0_is_shown(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"format_version": 1, "settings": {}}))
    zeros = dict.fromkeys(["monitor/honest", "objective/solved/mean", "idle_count"], 0)
    lines = [json.dumps({"step": i, "reward": i} | zeros) + "\n" for i in (1, 2)]
    (tmp_path / "metrics.jsonl").write_text("".join(lines))
    report.write([tmp_path], tmp_path / "page.html")
    page = (tmp_path / "page.html").read_text()
    assert [name in page for name in zeros] == [True, True, False]


def noise(size):
    return (size * np.random.default_rng(0).uniform(0.2, 1, 20)).tolist()


def test_rounding_errors_are_not_plotted_and_real_small_numbers_are(tmp_path):
    errors = {"loss": noise(-3e-7), "advantage_mean": noise(1e-9), "kl_sampler": noise(1e-12)}
    real = {"lr": noise(1e-7), "grad_norm": noise(1e-9), "kl_reference": noise(1e-7)}
    page = Page(make(tmp_path, errors | real | {"advantage_max": 2, "advantage_std": 1}))
    assert set(page.charts) == set(real)
    assert "0 up to rounding: loss, advantage_mean, kl_sampler." in page.text


@pytest.mark.parametrize(("size", "plotted"), [(1, False), (1e-7, True)])
def test_rounding_is_judged_by_the_size_of_the_terms(tmp_path, size, plotted):
    page = Page(make(tmp_path, {"loss": noise(1e-8), "advantage_min": -size}))
    assert ("loss" in page.charts) == plotted


def test_each_source_and_each_engine_call_has_a_row(tmp_path):
    parts = ["source/maths", "source/seconds", "collect/2", "collect/10"]
    names = [f"{part}/{x}" for part in parts for x in ("reward", "length")]
    metrics = dict.fromkeys(sorted(names), [None, 1, 2, None] * 5) | {"collect/2/responses": 7}
    held_out = [{"step": 0, "source/maths/reward": 0.5, "source/maths/problems": 9}]
    page = Page(make(tmp_path, metrics, held_out=held_out))
    assert list(page.charts) == ["held-out source/maths/reward", *names]
    headings = re.findall("<h3><bdi>(.*?)<", page.source)
    assert headings == ["maths", "seconds", "Engine call 2", "Engine call 10"]
    assert "each of 4 prompts." in page.text  # collect decides how many responses they get
    assert "Constant: collect/2/responses 7 . Engine call 10" in page.text
