"""Lanes that are sharded over devices, against single runs on one device."""

import jax
import numpy as np
import optax
import pytest
from tiny import ONE, assert_close

from jaxrl_llm import InputError, plan, policies, sweep, tasks, train
from jaxrl_llm.models import layout
from jaxrl_llm.planning import chips
from jaxrl_llm.planning.mesh_choice import Hardware
from jaxrl_llm.sweeps.lanes import LaneCompiler

pytestmark = pytest.mark.skipif(jax.device_count() < 8, reason="needs 8 devices")
ROWS = [{"prompt": f"Question {i}"} for i in range(8)]
TASK = tasks.TextTask(ROWS, [lambda completion_ids: [np.mean(x) / 261 for x in completion_ids]])
OPTIONS = {"steps": 2, "prompts": 4, "group": 2, "optimizer": optax.sgd, "progress": False}


@pytest.fixture
def seen(on_host):
    """The compiler and the state of the last update of any sweep."""
    found, call = {}, LaneCompiler.__call__

    def watched(compiler, name, *args, **options):
        results = call(compiler, name, *args, **options)
        if name.startswith("the update"):
            found.update(setup=compiler.setup, state=results[0])
        return results

    on_host(LaneCompiler, "__call__", watched)
    return found


def assert_lanes_are_single_runs(runs, method, policy, lr, **options):
    for seed in runs.axes["seed"]:
        alone = train(method, policy, TASK, mesh=ONE, lr=lr, seed=seed, **OPTIONS | options)
        lane = runs.metrics.sel(lr=lr, seed=seed)
        for name in ("reward", "entropy", "loss", "grad_norm"):
            assert_close(lane[name].values, alone.metrics[name], 1e-4)
        trained = runs.policy(lr=lr, seed=seed).params
        assert_close(trained, alone.policy.params, 1e-4)
        moved = jax.tree.map(lambda x, y: np.abs(x - np.asarray(y)).max(), trained, policy.params)
        assert max(jax.tree.leaves(moved)) > 0.01


def shard_of(x):
    return x.addressable_shards[0].data.shape


def test_lora_lanes_on_one_sharded_base_equal_single_runs(model_folder, seen):
    policy = policies.language_model(model_folder, max_new_tokens=4, lora_rank=2)
    mesh, grid = {"data": 2, "fsdp": 2, "tensor": 2}, {"lr": [0.1, 3.0]}
    runs = sweep("grpo", policy, TASK, grid=grid, seeds=2, mesh=mesh, **OPTIONS)
    assert seen["state"].step.shape == (4,)
    assert shard_of(seen["setup"].policy.base["embedding"]) == (272 // 2, 32 // 2)
    assert_lanes_are_single_runs(runs, "grpo", policy, 3.0)


def test_whole_model_lanes_on_parts_of_the_devices_equal_single_runs(model_folder, seen):
    policy = policies.language_model(model_folder, max_new_tokens=4)
    mesh, grid = {"fsdp": 2, "tensor": 2}, {"lr": [0.01, 0.3]}
    runs = sweep("rloo", policy, TASK, grid=grid, seeds=2, mesh=mesh, sample_batch=2, **OPTIONS)
    embedding = seen["state"].params["embedding"]
    assert shard_of(embedding) == (4 // 2, 272 // 2, 32 // 2)
    assert len(embedding.devices()) == 8
    assert_lanes_are_single_runs(runs, "rloo", policy, 0.3)


def test_a_lane_gets_a_mesh_only_if_it_needs_one_and_plan_agrees(model_folder, on_host, capsys):
    """The sweep is stopped before it compiles."""
    lengths, options = {"max_new_tokens": 2, "max_prompt_tokens": 40}, {"prompts": 2, "group": 2}
    policy = policies.language_model(model_folder, **lengths)
    on_host(Hardware, "here", lambda: Hardware(chips.GPUS["h100"], 8, 1, 1))

    def stop(compiler):
        raise StopIteration(layout.of_one_lane(compiler.parts.shape), *compiler.lanes)

    def planned(**limits):
        same = {"policy_options": {"dtype": "float32"}, "compile": False, "progress": False}
        return plan("rloo", model_folder, "h100:8", seeds=8, **same | lengths | options | limits)[0]

    def started(**limits):
        with pytest.raises(StopIteration) as stopped:
            sweep("rloo", policy, TASK, steps=1, seeds=8, **options, **limits)
        return stopped.value.args

    on_host(LaneCompiler, "place_setup", stop)
    assert started() == (layout.of_one_lane({}), 8)
    assert "Chose" not in capsys.readouterr().err
    alone = planned()
    short = {"memory_gb": (max(alone.memory.values()) - alone.state / 2) / 1e9}
    mesh, width = started(**short)
    assert mesh["fsdp"] * mesh["tensor"] > 1
    assert f"Chose --mesh {layout.written(mesh)}" in capsys.readouterr().err
    assert (mesh, width) == (planned(**short).mesh, planned(**short).lanes_at_once)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"mesh": {"data": 3}}, "has 3 devices and JAX sees 8"),
        ({"mesh": {"lanes": 2}}, "axes are data, fsdp, expert, tensor, not lanes"),
        ({"mesh": {"tensor": 4}}, "2 key-value heads do not divide over tensor=4"),
        ({"mesh": {"fsdp": 4}, "grid": {"prompts": [4, 6]}}, "6 prompts do not divide over the"),
        ({"sample_batch": 3, "mesh": {"fsdp": 2}}, "sample_batch must be a multiple of 2"),
    ],
)
def test_devices_that_do_not_suit_every_lane_are_refused(model_folder, options, message):
    policy = policies.language_model(model_folder, max_new_tokens=4)
    with pytest.raises(InputError, match=message):
        sweep("rloo", policy, TASK, steps=1, progress=False, **options)
