"""What a run compiles and imports before its first step."""

import dataclasses
import json
import math
import subprocess
import sys
from pathlib import Path

import jax
import jaxlib
import numpy as np
import pytest
import tiny
from tiny import ONE, FirstToken, assert_close

from jaxrl_llm import Method, advantages, evaluate, losses, methods, policies, sweep, tasks, train
from jaxrl_llm.models.kernels import graphs
from jaxrl_llm.policies import generation
from jaxrl_llm.rollouts import held_out
from jaxrl_llm.run.dry_run import probe
from jaxrl_llm.sampling import compiler
from jaxrl_llm.step.numbers import numbers_of, with_numbers
from jaxrl_llm.step.setup import Needs
from jaxrl_llm.storage.formats import read_lines
from jaxrl_llm.storage.paths import at

MODEL = Path(__file__).parents[1] / "format_1/model"


def run(method, **options):
    options = {"steps": 3, "mesh": ONE, "progress": False} | options
    return train(method, tiny.table(), FirstToken(size=8), **options)


def test_new_numbers_give_the_same_programs_and_their_own_results(monkeypatch):
    def programs_and_weights(method, **options):
        texts, compiled = [], graphs.compiled

        def noted(traced, device):
            texts.append(traced.lower().as_text())
            return compiled(traced, device)

        with monkeypatch.context() as patch:
            patch.setattr(graphs, "compiled", noted)
            return texts, run(method, **options).policy.params

    first, _ = programs_and_weights("grpo", lr=0.1, minibatches=2, decay_steps=9)
    other = methods.grpo(lr=0.3, minibatches=2, decay_steps=5, eps_high=0.01, kl_coef=0.5)
    second, weights = programs_and_weights(other, seed=7, steps=4)
    assert first == second
    # A copy is no longer known to be a built-in method, so its loss has constants.
    third, with_constants = programs_and_weights(dataclasses.replace(other), seed=7, steps=4)
    assert third != second
    assert_close(weights, with_constants)


@pytest.mark.parametrize("name", methods.__all__)
def test_a_method_with_other_numbers_is_the_method_that_they_build(name):
    recipe = getattr(methods, name)
    other = {key: 0.75 * float(x) for key, x in numbers_of(recipe()).items()}
    wanted, arrays = recipe(**other), {key: np.float32(x) for key, x in other.items()}
    assert Needs.of(with_numbers(recipe(), arrays)) == Needs.of(wanted)
    both = jax.jit(lambda x: (probe(with_numbers(recipe(), x), 2), probe(wanted, 2)))
    np.testing.assert_allclose(*both(arrays), rtol=1e-4)


def test_a_users_functions_may_branch_on_their_numbers():
    def mine(scale: float = 2.0, lr: float = 0.1):
        def advantage(rewards):
            sign = 1 if isinstance(scale, float) and scale > 1 else -1
            return sign * math.sqrt(scale) * advantages.grpo(rewards)

        return Method(advantage, losses.clipped(), lr=lr if lr < 1 else 0.0)

    chance = {x: jax.nn.softmax(run(mine, scale=x).policy.params)[:, 1].mean() for x in (0.5, 3.0)}
    assert chance[0.5] < jax.nn.softmax(tiny.table().params)[:, 1].mean() < chance[3.0]


def lucky(completion_ids):
    return [sum(ids) % 97 / 97 for ids in completion_ids]


@pytest.fixture(scope="module")
def policy(tmp_path_factory):
    """Its weights are large enough for each prompt to get a response of its own."""
    folder = tmp_path_factory.mktemp("model")
    tiny.save_model(folder, "qwen2", initializer_range=0.5)
    tiny.save_tokenizer(folder)
    return policies.language_model(folder, max_new_tokens=4)


TASK = tasks.TextTask(
    [{"prompt": f"Question {i}"} for i in range(12)],
    [lucky],
    held_out=[{"prompt": f"Other {i % 10}"} for i in range(11)],  # one comes twice
)
SMALL = {"steps": 2, "prompts": 3, "group": 2, "lr": 0.05}


def by_problem(policy):
    found = evaluate(policy, TASK, progress=False).scores["greedy"].by_problem
    assert len({*found.values()}) > 5
    return found


def test_a_small_evaluation_uses_the_sampler_of_training_and_leaves_it_alone(policy, capsys):
    scored = train("dr-grpo", policy, TASK, mesh=ONE, eval_every=1, **SMALL)
    said = capsys.readouterr().err.splitlines()
    assert sum(x.startswith("Compiling") and "sampler" in x for x in said) == 1
    assert scored.held_out[0]["by_problem"]["greedy"] == by_problem(policy)
    assert scored.held_out[2]["by_problem"]["greedy"] == by_problem(scored.policy)
    plain = train("dr-grpo", policy, dataclasses.replace(TASK, held_out=()), mesh=ONE, **SMALL)
    assert_close(scored.policy.params, plain.policy.params, 0)


def test_the_lanes_of_a_sweep_share_the_scoring_of_their_start(policy, on_host, tmp_path):
    graded = []

    def seen(prompts):
        graded.extend(x for x in prompts if x.startswith("Other"))
        return [0.0] * len(prompts)

    on_host(held_out, "_LITTLE_WORK", 0)
    task = dataclasses.replace(TASK, monitors=[seen])
    sweep("dr-grpo", policy, task, seeds=3, out=tmp_path, progress=False, **SMALL)
    assert len(graded) == (1 + 3) * len(TASK.held_out)
    lanes = [read_lines(at(f"{tmp_path}:seed={x}") / "held_out.jsonl") for x in range(3)]
    assert [x[0]["by_problem"]["greedy"] for x in lanes] == [by_problem(policy)] * 3
    assert len({x[1]["reward"] for x in lanes}) == 3


@pytest.mark.skipif(not jaxlib.__version__.startswith("0.10."), reason="needs that XLA's options")
def test_only_a_tiny_model_is_optimised_less_and_it_writes_the_same(monkeypatch):
    def generated(**settings):
        given, compiled = [], graphs.compiled

        def noted(traced, device, **options):
            given.append(options)
            return compiled(traced, device, **options)

        with monkeypatch.context() as patch:
            patch.setattr(graphs, "compiled", noted)
            patch.setenv("XLA_FLAGS", "--xla_backend_optimization_level=0")
            for name, value in settings.items():
                patch.setattr(compiler, name, value)
            generation._programs_for.cache_clear()
            return policies.language_model(MODEL, max_new_tokens=3).generate(["Hi"]), given[0]

    quickly, fully = generated(), generated(_TINY=1000)
    assert quickly == (fully[0], {"xla_cpu_use_fusion_emitters": False})
    assert fully[1] == {}


def test_preparing_a_run_imports_nothing_slow_that_it_has_no_use_for():
    code = (
        "import sys, jaxrl_llm.cli.commands; from jaxrl_llm import policies;"
        f"policies.language_model({str(MODEL)!r});"
        "print({'torch', 'pandas', 'xarray', 'matplotlib', 'scipy.optimize'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"


def test_grading_and_comparing_files_imports_no_jax(tmp_path):
    rows = [{"prompt": f"{i}?", "completion": f"{i % 3}", "answer": f"{i}"} for i in range(5)]
    (tmp_path / "rows.jsonl").write_text("".join(json.dumps(x) + "\n" for x in rows))
    commands = [
        "data rows.jsonl",
        "eval --completions rows.jsonl --out a",
        "eval --completions rows.jsonl --out b",
        "compare a b",
    ]
    code = (
        "import os, sys; from jaxrl_llm.cli import main;"
        f"os.chdir({str(tmp_path)!r}); statuses = [main(x.split()) for x in {commands}];"
        "print(statuses, {'jax', 'transformers', 'pandas', 'scipy.stats'} & set(sys.modules))"
    )
    printed = subprocess.check_output([sys.executable, "-c", code], text=True)
    assert "60.0%" in printed
    assert printed.endswith("[0, 0, 0, 0] set()\n")
