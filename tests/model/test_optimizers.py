"""A user's optimiser acts as it would on transformers' own tensors."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
import tiny
from safetensors.numpy import load_file, save_file
from tiny import assert_close

from jaxrl_llm import Critic, Method, advantages, learner, losses, methods, policies, sweep, tasks
from jaxrl_llm.models import layout
from jaxrl_llm.step.optimizer import optimizer
from jaxrl_llm.step.setup import Setup

MUON = optax.contrib.muon
EVERYTHING = tiny.EXPERTS | tiny.DELTA | {"shared_expert_intermediate_size": 8}


def load(folder):
    return policies.language_model(folder, max_new_tokens=4, dtype="float32")


def saved(folder, kind, **changes):
    """A tiny model's tensors as transformers writes them, with a matrix for each expert."""
    tiny.save_model(folder, kind, **changes)
    tiny.save_tokenizer(folder)
    return load_file(folder / "model.safetensors")


def as_params(folder, tensors):
    """These tensors, stacked and fused by the code that loads a checkpoint."""
    save_file(jax.tree.map(np.array, tensors), folder / "model.safetensors", {"format": "pt"})
    return load(folder).params


def noise_like(tensors):
    rng = np.random.default_rng(0)
    return jax.tree.map(lambda x: np.float32(rng.normal(size=x.shape)), tensors)


def ours(make, policy):
    return optimizer(Setup.of(methods.grpo(optimizer=make, max_grad_norm=None), policy), 0.1)


def change(descent, params, grads):
    return jax.jit(lambda x, g: descent.update(g, descent.init(x), x)[0])(params, grads)


def shapes_seen(make_learner):
    """The shapes that an optimiser is given, for the policy and then for any critic."""
    seen = []

    def spy(rate):
        def init(tensors):
            seen.append({name: x.shape for name, x in tensors.items()})

        return optax.GradientTransformation(init, optax.identity().update)

    made = make_learner(spy)
    seen.clear()  # of the dry run
    jax.eval_shape(made.init)
    return seen[0], seen[-1]


def test_muon_takes_the_hidden_matrices_and_adam_the_rest_on_a_mesh(tmp_path):
    tensors = saved(tmp_path, "qwen2", tie_word_embeddings=False)
    policy, grads = load(tmp_path), noise_like(tensors)
    hidden = {name: x for name, x in tensors.items() if name.endswith("proj.weight")}
    wanted = change(optax.nadam(0.1), tensors, grads)
    as_stored = optax.contrib.MuonDimensionNumbers(reduction_axis=1, output_axis=0)
    muon = MUON(0.1, muon_weight_dimension_numbers=dict.fromkeys(hidden, as_stored))
    wanted |= change(muon, hidden, {name: grads[name] for name in hidden})

    mesh = layout.make_mesh({"fsdp": 2, "tensor": 2})
    given = policy.params, as_params(tmp_path, grads)
    given = jax.device_put(given, layout.shardings(given, mesh))
    with jax.set_mesh(mesh):
        found = change(ours(lambda rate: MUON(rate), policy), *given)
    assert_close(found, as_params(tmp_path, wanted), 1e-4)


def test_factors_norms_and_masks_are_those_of_each_tensor_and_expert(tmp_path):
    def make(rate):
        return optax.chain(
            optax.scale_by_factored_rms(min_dim_size_to_factor=2),
            optax.add_decayed_weights(1.0, lambda t: {k: x.ndim == 2 for k, x in t.items()}),
            optax.scale_by_trust_ratio(),
        )

    tensors = saved(tmp_path, "qwen3_5_moe_text", **EVERYTHING | {"num_experts": 2})
    policy, grads = load(tmp_path), noise_like(tensors)
    names = {name.replace("language_model.", ""): name for name in tensors}
    assert "model.layers.0.mlp.experts.1.up_proj.weight" in names
    found = change(ours(make, policy), policy.params, as_params(tmp_path, grads))
    assert_close(found, as_params(tmp_path, change(make(0.1), tensors, grads)), 1e-4)

    mesh = layout.make_mesh({"fsdp": 2, "expert": 2})
    state = jax.eval_shape(ours(MUON, policy).init, policy.params)
    for path, x in jax.tree.leaves_with_path(layout.placed_shapes(state, mesh)):
        if ".experts." in str(path):
            assert np.prod(x.sharding.shard_shape(x.shape)) == x.size // 4


def test_a_critic_and_adapters_are_seen_by_the_names_of_transformers_and_peft(tmp_path):
    import peft

    model = tiny.save_model(tmp_path, "gemma3_text", head_dim=8)
    tiny.save_tokenizer(tmp_path)
    policy, head = load(tmp_path), {"value_head.weight": (32,), "value_head.bias": ()}

    def with_critic(policy, spy):
        critic = Critic(optimizer=spy)
        return learner(Method(advantages.gae, losses.clipped(), critic=critic), policy)

    wanted = {name: tuple(x.shape) for name, x in model.named_parameters()}
    assert shapes_seen(partial(with_critic, policy))[1] == wanted | head

    model = peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules="all-linear"))
    adapters = peft.get_peft_model_state_dict(model).items()
    wanted = {name.removeprefix("base_model.model."): tuple(x.shape) for name, x in adapters}
    found = shapes_seen(lambda spy: learner("ppo", policy.with_lora(2), optimizer=spy))
    assert found == (wanted, wanted | head)


def test_muon_takes_the_embedding_if_it_is_told_to():
    def axes(tensors):
        matrix = optax.contrib.MuonDimensionNumbers()
        return {name: matrix if "embed" in name else None for name in tensors}

    make = partial(MUON, muon_weight_dimension_numbers=axes)
    policy = tiny.language_model()
    grads = noise_like(policy.params)
    found = change(ours(make, policy), policy.params, grads)
    wanted = change(MUON(0.1), grads["embedding"], grads["embedding"])
    assert_close(found["embedding"], wanted, 1e-4)


def test_a_sweep_resumes_with_an_optimiser_that_picks_tensors_by_name(tmp_path):
    def only_keys_of_layer_one(rate):
        def labels(tensors):
            return {name: name == "model.layers.1.self_attn.k_proj.weight" for name in tensors}

        return optax.partition({True: optax.lamb(rate), False: optax.set_to_zero()}, labels)

    class Even(tasks.DeviceTask, kw_only=True):
        def prompts(self, ids):
            return tiny.prompts([1, 2], [3, 4])._replace(ids=ids)

        def rewards(self, rollout, key):
            return jnp.float32(rollout.tokens[..., 0] % 2)

    policy = tiny.language_model(scale=1.0, max_new_tokens=1)
    options = {"grid": {"lr": [0.01]}, "prompts": 2, "out": tmp_path, "progress": False}
    options["optimizer"] = only_keys_of_layer_one
    sweep("rloo", policy, Even(size=2), steps=1, **options)
    runs = sweep("rloo", policy, Even(size=2), steps=2, **options)
    moved = jax.tree.map(np.not_equal, runs.policy(lr=0.01, seed=0).params, policy.params)
    keys = moved["layers"]["qkv"]["weight"][1, :, -2]
    assert keys.any()
    assert sum(x.sum() for x in jax.tree.leaves(moved)) == keys.sum()
