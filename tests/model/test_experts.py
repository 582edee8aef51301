"""Qwen3-MoE against transformers."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import tiny
from safetensors.numpy import load_file, save_file
from tiny import assert_close

from jaxrl_llm import InputError, Rollout, policies
from jaxrl_llm.models import Decoder, experts, grouped
from jaxrl_llm.models.decoder import unstack


def saved(folder, **changes):
    model = tiny.save_model(folder, "qwen3_moe", vocab_size=261, **tiny.EXPERTS | changes)
    tiny.save_tokenizer(folder)
    return model, policies.language_model(folder, max_new_tokens=6)


@pytest.mark.parametrize("normalised", [True, False])
def test_scores_and_gradients_match_transformers(tmp_path, normalised):
    import torch

    theirs, policy = saved(tmp_path, norm_topk_prob=normalised, tie_word_embeddings=False)
    ids = np.random.default_rng(0).integers(0, 256, (3, 40))
    loss = theirs(torch.tensor(ids), labels=torch.tensor(ids)).loss
    loss.backward()
    mask = np.ones((3, 1, 39), bool)
    rollout = Rollout(tiny.prompts(*ids[:, :1]), ids[:, None, 1:], mask, None, None)
    ours = jax.jit(
        jax.value_and_grad(lambda w: -policy.replace(params=w).score(rollout).logp.mean())
    )
    value, grads = ours(policy.params)
    assert_close(value, loss.item())
    for i, layer in enumerate(theirs.model.layers):
        own = jax.tree.map(lambda x, i=i: x[i], grads["layers"]["experts"])
        assert_close(own["router"], layer.mlp.gate.weight.grad.numpy())
        assert_close(own["gate_up"].reshape(4, -1, 32), layer.mlp.experts.gate_up_proj.grad.numpy())
        assert_close(own["down"], layer.mlp.experts.down_proj.grad.numpy())
    assert_close(grads["embedding"], theirs.model.embed_tokens.weight.grad.numpy())


def test_experts_load_singly_or_packed_and_a_missing_one_is_named(tmp_path):
    theirs, policy = saved(tmp_path)
    file = tmp_path / "model.safetensors"
    single = load_file(file)
    packed = {
        name: x.numpy() for name, x in theirs.state_dict().items() if name != "lm_head.weight"
    }
    assert "model.layers.0.mlp.experts.gate_up_proj" in packed.keys() - single.keys()
    save_file(packed, file)
    assert_close(policies.language_model(tmp_path).params, policy.params, 0)
    del single["model.layers.1.mlp.experts.3.up_proj.weight"]
    save_file(single, file)
    with pytest.raises(InputError, match=r"no tensor model\.layers\.1\.mlp\.experts\.3\.up_proj"):
        policies.language_model(tmp_path)


def test_routing_is_float32_and_the_same_in_decoding_and_training():
    config = dataclasses.replace(tiny.CONFIG, experts=4, active_experts=1)
    router = jnp.ones((4, 16)).at[2, 0].add(1e-4)  # a tie in bfloat16
    assert experts.route(jnp.ones((1, 16), jnp.bfloat16), router, config)[0].tolist() == [[2]]
    policy = tiny.language_model(config)
    half = Decoder(config, jnp.bfloat16).apply({"params": policy.params}, method=unstack)
    assert {k: x.dtype for k, x in half.layers[0]["params"]["experts"].items()} == {
        "router": "float32",
        "gate_up": "bfloat16",
        "down": "bfloat16",
    }
    prompts = tiny.prompts([3, 4, 5], [6])
    lanes = jax.tree.map(lambda x: jnp.stack([x, -x]), policy.params)

    @jax.jit
    @jax.vmap
    def both(params):
        rollout = policy.replace(params=params).sample(prompts, jax.random.key(0), 4)
        return rollout.logp, policy.replace(params=params).score(rollout).logp

    assert_close(*both(lanes), 1e-4)


def test_the_work_follows_the_active_experts(monkeypatch):
    def rows_run(count, active):
        chosen = np.argsort(np.random.default_rng(0).random((512, count)))[:, :active]
        sizes = experts._Order.of(jnp.array(chosen), count).sizes
        return grouped._each_tile(sizes, chosen.size, lambda n, e, rows: n + len(rows), 0)

    monkeypatch.setattr(grouped, "tile_size", lambda *x: 8)
    for count, active in ((8, 2), (64, 2), (64, 8)):
        assert 512 * active <= rows_run(count, active) < 512 * active + 8 * count


def test_tokens_in_chunks_give_the_same_scores_and_gradients(monkeypatch):
    policy = tiny.language_model(dataclasses.replace(tiny.CONFIG, experts=4, active_experts=2), 5)
    rollout = tiny.sample(policy, tiny.prompts([3, 4, 5], [6]))

    def with_gradient():
        return jax.jit(
            jax.value_and_grad(lambda w: policy.replace(params=w).score(rollout).logp.mean())
        )(policy.params)

    whole = with_gradient()
    monkeypatch.setattr(experts, "MOST_COPIES", 50)
    assert_close(with_gradient(), whole)
