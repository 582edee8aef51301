"""Every axis of the mesh against one device."""

import dataclasses
import functools
import itertools

import jax
import numpy as np
import pytest
import tiny
from tiny import SGD, assert_close, take_step

from jaxrl_llm import InputError, Rollout, methods, policies, tasks, train
from jaxrl_llm.models import Decoder, layout
from jaxrl_llm.models.decoder import read_packed
from jaxrl_llm.models.segments import Segments
from jaxrl_llm.policies import running

SPARSE = dataclasses.replace(tiny.CONFIG, layers=1, experts=4, active_experts=2, tied=False)
DENSE = dataclasses.replace(tiny.CONFIG, layers=1, qkv_bias=True)
METHODS = {
    "group": methods.bnpo(**SGD, warmup_steps=0),
    "critic": methods.bpco(**SGD | {"lr": 0.3}, critic_lr=0.1, minibatches=1),
    "pairs": methods.bvpo(**SGD),
}
MESHES = {
    "data": {"data": 8},
    "fsdp": {"fsdp": 8},
    "tensor": {"tensor": 2},
    "expert": {"expert": 4},
    "mixed": {"fsdp": 2, "expert": 2, "tensor": 2},
    "dense": {"data": 2, "fsdp": 2, "tensor": 2},
}
THREE_AXES = "mixed", "dense"
pytestmark = pytest.mark.skipif(jax.device_count() < 8, reason="needs 8 devices")


@functools.cache
def scene(config):
    policy, rng = tiny.language_model(config, scale=5.0, max_new_tokens=6), np.random.default_rng(0)
    prompts = tiny.prompts(*(rng.integers(0, 24, n % 3 + 2) for n in range(8)))
    lengths = rng.integers(1, 7, (8, 2))
    tokens, mask = rng.integers(0, 24, (8, 2, 6)), np.arange(6) < lengths[..., None]
    traces = np.repeat(np.arange(8)[:, None] % 2, 2, 1)
    made = Rollout(
        prompts, tokens, mask, None, lengths < 6, rng.uniform(size=(8, 2, 1)), None, traces
    )
    return policy, jax.device_get(made._replace(logp=tiny.score(policy, made).logp))


@functools.cache
def outcome(method, config, mesh=None):
    """Two steps, since a critic's head starts at 0 and passes no gradient on in the first."""
    change, metrics, state = take_step(
        METHODS[method], *scene(config), devices=MESHES.get(mesh, 1), steps=2
    )
    return change, metrics["loss"], metrics["grad_norm"], state.critic and state.critic[0]


# A mesh of three axes covers each of them. Single axes show which one is at fault.
@pytest.mark.parametrize(
    ("method", "mesh"),
    [*(("group", mesh) for mesh in MESHES), *itertools.product(["critic", "pairs"], THREE_AXES)],
)
def test_a_mesh_gives_the_loss_and_gradient_of_one_device(method, mesh):
    config = SPARSE if "expert" in MESHES[mesh] else DENSE
    assert outcome(method, config)[2] > 0.01
    assert_close(outcome(method, config, mesh), outcome(method, config), 1e-4)


def test_short_prompts_keep_their_own_rows_on_a_mesh_of_three_axes():
    """At these sizes XLA, left to itself, moves the activations and swaps rows 1 and 2."""
    config = dataclasses.replace(tiny.CONFIG, width=32, mlp_width=48, head_dim=8)
    params = jax.device_get(tiny.language_model(config, 3.0).params)
    tokens, start = np.random.default_rng(0).integers(0, 24, (4, 16)), np.zeros((4, 16), int)

    def states(params, tokens):
        given = tokens, Segments(start, start, start), 16
        return Decoder(config).apply({"params": params}, *given, method=read_packed)[0]

    wanted, mesh = (
        jax.device_get(jax.jit(states)(params, tokens)),
        layout.make_mesh(MESHES["dense"]),
    )
    with jax.set_mesh(mesh):
        got = jax.jit(states)(layout.put(params, layout.shardings(params, mesh)), tokens)
    assert_close(got, wanted)


def test_a_run_on_a_mesh_samples_what_one_device_does_and_restores_on_others(tmp_path):
    """Covers the sampler, the layout of the state, and resuming on another number of devices."""
    tiny.save_model(tmp_path, "qwen3_moe", initializer_range=0.05, **tiny.EXPERTS)
    tiny.save_tokenizer(tmp_path)
    rows = [{"prompt": f"Question {i}"} for i in range(8)]
    task = tasks.TextTask(rows, [lambda completion_ids: [np.mean(x) / 261 for x in completion_ids]])

    def run(steps, mesh, out=None):
        policy = policies.language_model(tmp_path, max_new_tokens=4, mesh=mesh)
        options = {"prompts": 8, "group": 2, "sample_batch": 4, "lr": 1e-3, "progress": False}
        return train("dr-grpo", policy, task, steps=steps, mesh=mesh, out=out, **options)

    spread, alone = run(2, MESHES["mixed"], tmp_path / "run"), run(3, tiny.ONE)
    shards = jax.tree.map(
        lambda x: x.size // x.addressable_shards[0].data.size, spread.policy.params
    )
    assert (shards["embedding"], shards["layers"]["qkv"]["weight"]) == (4, 4)
    assert shards["layers"]["experts"] == {"gate_up": 8, "down": 8, "router": 1}
    for mesh in (tiny.ONE, {"fsdp": 2}):
        again = policies.language_model(tmp_path / "run", mesh=mesh)
        assert_close(again.params, spread.policy.params, 0)
    resumed = run(3, tiny.ONE, tmp_path / "run")
    assert_close(resumed.metrics["reward"], alone.metrics["reward"])
    assert_close(resumed.metrics["grad_norm"], alone.metrics["grad_norm"], 1e-3)


@pytest.mark.parametrize(
    ("mesh", "message"),
    [
        ({"data": 3}, "has 3 devices and JAX sees 8"),
        ({"fsdp": 4, "tensor": 4}, "has 16 devices and JAX sees 8"),
        ({"tensor": 4}, "2 key-value heads do not divide over tensor=4"),
        ({"data": 2, "fsdp": 4}, "4 prompts do not divide over the mesh data=2,fsdp=4"),
        ({"expert": 2}, "the model has no experts"),
        ({"model": 2}, "axes are data, fsdp, expert, tensor, not model"),
        ({"data": 0}, "data must be a whole number from 1"),
    ],
)
def test_a_mesh_that_does_not_divide_is_refused_by_name(mesh, message):
    with pytest.raises(InputError, match=message):
        train("grpo", scene(DENSE)[0], tiny.FirstToken(), steps=1, mesh=mesh)


@pytest.mark.parametrize(
    "filters", [{}, {"top_k": 7}, {"top_p": 0.05}, {"top_p": 0.9, "top_k": 200}]
)
def test_a_vocabulary_in_parts_gives_the_tokens_of_a_whole_one(filters):
    """601 tokens are 5 blocks, so of four parts one is half padding and one is all padding."""
    config = dataclasses.replace(DENSE, vocab_size=601, kv_heads=4, tied=False)
    policy = tiny.language_model(config, 5.0, max_new_tokens=12, temperature=0.7, **filters)
    prompts, greedy = tiny.prompts([600, 4], [5, 300, 151]), np.arange(6) == 0

    def sample(policy):
        sampler = running.sampler(policy, prompts, jax.random.key(0), 6, greedy)
        return sampler.rollout(sampler.run())

    wanted, policy = jax.jit(sample)(policy), jax.device_get(policy)
    with jax.set_mesh(layout.make_mesh({"fsdp": 2, "tensor": 4})):
        got = jax.jit(sample)(policy)
    assert np.array_equal(got.tokens, wanted.tokens)
    assert set(np.ravel(got.tokens) // 256) == {0, 1, 2}
    assert_close((got.logp, got.entropy), (wanted.logp, wanted.entropy), 1e-4)
