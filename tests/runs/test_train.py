"""Whole runs on a device task."""

import json
import shutil
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import tiny
from tiny import ONE, FirstToken, assert_close, untimed

from jaxrl_llm import InputError, Method, advantages, clipping, losses, methods, train
from jaxrl_llm.run import checks
from jaxrl_llm.step.setup import Setup
from jaxrl_llm.storage.outputs import held

ALWAYS_LOGGED = {
    *("step", "reward", "loss", "grad_norm", "step_seconds", "length", "truncated", "entropy"),
    *("kl_sampler", "clip_fraction", "dual_clip_fraction", "advantage_mean"),
    *("advantage_std", "generated_tokens", "utilisation"),
}
PAPERS = {
    "bnpo": {"bnpo/alpha", "bnpo/variance", "bnpo/max_weight", "bnpo/p_0_to_0.2"},
    "dcpo": {"sas/visits", "sas/drift", "clip_fraction/q_under_0.01"},
    "dapo": {"shortfall", "sampling_rounds", "overlong_penalty"},
    "grpo": {"kl_reference", "tied_groups"},
    "bpco": {
        *("critic/explained_variance", "critic/explained_variance_of_return", "critic/loss"),
        *("critic/value_min", "critic/outside_range", "critic/lambda", "advantage_max"),
    },
    "vapo": {"supervised/loss", "critic/memory_share"},
}


def run(method, task=None, policy=None, **options):
    defaults = {"steps": 6, "lr": 0.1, "mesh": ONE, "progress": False}
    return train(method, policy or tiny.table(), task or FirstToken(size=8), **defaults | options)


@pytest.mark.parametrize(
    "name", [x for x in methods.__all__ if x != "distill" and not methods.named(x)().offline]
)
def test_every_online_method_learns_and_logs_its_diagnostics(name):
    result = run(getattr(methods, name), steps=60)
    assert jax.nn.softmax(result.policy.params)[:, 1].mean() > 0.7
    assert set(result.metrics) >= ALWAYS_LOGGED | PAPERS.get(name, set())
    assert all(np.isfinite(x).all() and x.shape == (60,) for x in result.metrics.values())


def test_a_method_composed_from_parts():
    rewards, old_logp = jnp.array([[1.0, 0], [1, 1]]), jnp.log(jnp.array([0.5]))
    assert advantages.bnpo(rewards).shape == rewards.shape
    assert clipping.dynamic(old_logp, eps_low=0.16, eps_high=0.2)[0] == 0.5
    mine = Method(
        advantage=advantages.bnpo,
        loss=losses.clipped(clipping.dynamic, losses.token_mean) + 0.01 * losses.kl(),
    )
    policy = tiny.table()
    result = train(mine, policy, FirstToken(size=8), steps=200)
    assert np.all(result.policy.params[:, 1] > 0)
    assert not np.any(policy.params)


def test_a_seed_repeats_a_run_on_any_number_of_devices():
    first = untimed(run(methods.dcpo).metrics)
    assert_close(untimed(run(methods.dcpo, mesh=None).metrics), first)
    assert not np.array_equal(run(methods.dcpo, seed=1).metrics["length"], first["length"])
    assert len(set(run(methods.grpo, lr=0.0, prompts=8).metrics["length"])) > 3


@pytest.mark.parametrize("prompts", [3, 12])
def test_each_epoch_visits_every_prompt_once(prompts):
    result = run(methods.dcpo, steps=24 // prompts, prompts=prompts)
    assert result.state.visits.tolist() == [3] * 8


def test_dynamic_sampling_fills_the_batch_or_logs_the_shortfall():
    dapo = methods.dapo(overlong_factor=0.0)
    metrics = run(dapo, FirstToken(size=8, hopeless=4), lr=0.0).metrics
    assert not metrics["shortfall"].any()
    assert metrics["sampling_rounds"].max() > 1
    assert_close(metrics["utilisation"], 1 / metrics["sampling_rounds"])
    result = run(dapo, FirstToken(size=8, hopeless=8))
    assert set(result.metrics["shortfall"]) == {4}
    assert set(result.metrics["sampling_rounds"]) == {10}
    assert not np.any(result.policy.params)


def test_remax_subtracts_a_greedy_response_that_it_does_not_train_on():
    policy = tiny.table().replace(params=jnp.tile(jnp.array([0, 0.1, 0]), (8, 1)))
    metrics = train(methods.remax, policy, FirstToken(size=8), steps=1, group=1, prompts=8).metrics
    assert_close(metrics["advantage_mean"], metrics["reward"] - 1)
    assert_close(metrics["generated_tokens"], 8 * (metrics["length"] + 3))


def test_idle_parts_and_skipped_updates_are_reported(capsys):
    run(methods.dcpo, steps=2, minibatches=1, progress=True)
    said = capsys.readouterr().err
    assert "clipping cannot act" in said
    assert "history cannot act" in said
    broken = Method(advantages.grpo, losses.per_token(lambda logp: logp * jnp.inf))
    run(broken, checkpoint_every=6, progress=True)
    said = capsys.readouterr().err
    assert "skipped 6 update(s) with a non-finite gradient" in said
    assert "cannot act" not in said


def test_no_built_in_method_has_a_note_on_its_defaults():
    def notes(method, steps=20):
        setup = Setup.of(method, None, num_prompts=2000, reward_names=("right_sum",))
        return checks.idle_parts(setup, steps)

    assert not [note for name in methods.__all__ for note in notes(getattr(methods, name)())]
    assert not notes(methods.grpo(kl_coef=0, lr=0.1))
    for asked in methods.grpo(eps_high=0.3), methods.dapo(minibatches=1):
        assert "clipping cannot act" in notes(asked)[0]


def test_a_longer_run_in_the_same_folder_equals_an_unbroken_one(tmp_path):
    whole = run(methods.dcpo, checkpoint_every=3)
    run(methods.dcpo, steps=3, out=tmp_path)
    with (tmp_path / "metrics.jsonl").open("a") as file:
        file.write('{"step": 4, "reward": 9}\n{"step": 5, "rew')  # as a crash would leave it
    resumed = run(methods.dcpo, out=tmp_path)
    assert_close(untimed(resumed.metrics), untimed(whole.metrics), 0)
    assert_close((resumed.policy.params, resumed.state), (whole.policy.params, whole.state), 0)
    lines = (tmp_path / "metrics.jsonl").read_text().splitlines()
    assert [json.loads(line)["step"] for line in lines] == [1, 2, 3, 4, 5, 6]
    assert_close(run(methods.dcpo, out=tmp_path).policy.params, whole.policy.params, 0)


def test_a_long_run_logs_the_same_however_it_is_cut_up():
    whole, parts = (run(methods.dcpo, steps=70, checkpoint_every=n) for n in (70, 9))
    assert_close(untimed(whole.metrics), untimed(parts.metrics), 0)


def test_a_folder_refuses_anything_but_its_own_run(tmp_path):
    run(methods.dcpo, steps=2, out=tmp_path)
    before = {path.name: path.read_bytes() for path in tmp_path.glob("*.json*")}
    for change, message in [
        ({"lr": 0.2}, "lr was 0.1 and is now 0.2"),
        ({"eps_high": 0.3}, "eps_high was 0.2"),
        ({"seed": 1}, "seed was 0"),
        ({"task": FirstToken(size=8, scale=0.5)}, "data was"),
        ({"steps": 1}, "already holds 2 steps"),
        ({"policy": tiny.table().replace(params=jnp.ones((8, 3)))}, "starting_policy was"),
    ]:
        with pytest.raises(InputError, match=message):
            run(methods.dcpo, out=tmp_path, **change)
    with held(tmp_path, "run"), pytest.raises(InputError, match="Another run"):
        run(methods.dcpo, out=tmp_path)
    assert before == {path.name: path.read_bytes() for path in tmp_path.glob("*.json*")}

    config = json.loads(before["config.json"])
    assert config["format_version"] == 2
    (tmp_path / "config.json").write_text(json.dumps(config | {"format_version": 3}))
    with pytest.raises(InputError, match="format version 3"):
        run(methods.dcpo, out=tmp_path)
    (tmp_path / "config.json").write_text('{"model_type": "llama"}')
    with pytest.raises(InputError, match="holds other files"):
        run(methods.dcpo, out=tmp_path)


def test_a_folder_notices_another_method_under_the_same_name(tmp_path):
    def mine(advantage=advantages.grpo, kl_coef=0.1):
        return Method(advantage, losses.clipped() + kl_coef * losses.kl())

    options = {"out": tmp_path, "steps": 1, "lr": optax.constant_schedule(0.1)}
    run(mine(), **options)
    slower = {"lr": optax.constant_schedule(0.01)}
    for method, change in [(mine(advantages.rloo), {}), (mine(kl_coef=0.2), {}), (mine(), slower)]:
        with pytest.raises(InputError, match="advantage, loss, optimiser or schedule has changed"):
            run(method, **options | change)
    logged = (tmp_path / "metrics.jsonl").read_text()
    shutil.rmtree(tmp_path / "checkpoints")
    run(mine(), **options)
    assert [x.read_text() for x in tmp_path.glob("earlier-logs-*/metrics.jsonl")] == [logged]


@pytest.mark.parametrize(
    ("method", "options", "message"),
    [
        (methods.grpo, {"group": 1}, "group of 1"),
        (methods.grpo, {"epsilon": 0.1}, "no setting epsilon. It has: ddof, eps_low"),
        (methods.grpo, {"lr": -1.0}, "lr must be 0 or more"),
        (methods.grpo, {"eps_high": "big"}, "eps_high must be a number"),
        ("grpo", {"decay_steps": "1k"}, "decay_steps must be a number"),
        ("grpo", {"warmup_steps": None}, "warmup_steps must be a number"),
        ("grpo", {"optimizer": optax.sgd, "b1": 0.5}, "b1 belongs to AdamW"),
        (Method(advantages.grpo, losses.per_token(lambda logp: logp.mean())), {}, "each token"),
        ("dpo", {"beta": -1}, "beta must be above 0"),
        ("dpo", {"beta": None}, "beta must be a number"),
        ("ppo", {"value_clip": "abc"}, "value_clip must be a number"),
        ("grpo", {"out": "az://bucket/run"}, "must be local, or start with gs:// or s3://"),
        ("grpo", {"sample_batch": 3}, "sample_batch must divide the 4 prompts"),
        (methods.grpo, {"steps": 0}, "steps must be"),
        (methods.grpo, {"mesh": {"data": 64}}, "has 64 devices"),
        (methods.mo_grpo, {"weights": [1, 2]}, "1 rewards but 2 weights"),
        (methods.dcpo, {"window": 40}, "max_window"),
        (methods.bnpo, {"task": FirstToken(size=8, scale=2.0)}, r"reward of 2 .* \[0.0, 1.0\]"),
        (Method(lambda r: r.mean(1), losses.clipped()), {}, r"returned shape \(4,\)"),
        (Method(advantages.grpo, losses.per_token(lambda logq: logq)), {}, "takes logq"),
    ],
)
def test_bad_settings_are_explained(method, options, message):
    with pytest.raises(InputError, match=message):
        run(method, **options)


def test_a_finished_run_or_sweep_leaves_no_compiled_program_behind():
    """In a process of its own, since the tests keep their programs to share them."""
    program = """
import gc, jax.extend
from jaxrl_llm import sweep, tasks, train
task = tasks.bandit()
for _ in range(2):
    train("reinforce", task.policy(), task, steps=1, progress=False)
    sweep("reinforce", task.policy(), task, steps=1, grid={"lr": [0.1, 0.2]}, progress=False)
    gc.collect()
    print(len(jax.extend.backend.get_backend().live_executables()))
"""
    first, second = subprocess.check_output([sys.executable, "-c", program], text=True).split()
    assert first == second


def test_importing_the_library_loads_no_heavy_extras():
    code = (
        "import sys; from jaxrl_llm import *;"
        "print({'transformers', 'datasets', 'matplotlib', 'torch', 'sympy'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"
