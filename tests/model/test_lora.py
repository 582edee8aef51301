import jax
import numpy as np
import pytest
import tiny
from tiny import ONE, assert_close, untimed

from jaxrl_llm import methods, policies, sweep, tasks, train


def low_ids(completion_ids):
    """Relative to the batch's best, so that lanes graded together would affect each other."""
    shares = np.array([np.mean(np.array(ids) < 128) + ids[0] / 1000 for ids in completion_ids])
    return shares / shares.max()


def randomised(policy):
    rng = np.random.default_rng(0)
    return policy.replace(
        params=jax.tree.map(lambda x: np.float32(rng.normal(0, 0.1, x.shape)), policy.params)
    )


def test_adapters_start_inert_and_equal_merged_weights_in_transformers(tmp_path):
    import torch

    model = tiny.save_model(tmp_path, "qwen3", head_dim=16)
    tiny.save_tokenizer(tmp_path)
    base = policies.language_model(tmp_path, max_new_tokens=5)
    prompts = tiny.prompts([5, 6, 7])
    assert_close(tiny.sample(base.with_lora(2), prompts), tiny.sample(base, prompts))

    policy = randomised(base.with_lora(2, alpha=3))
    for name, weight in model.named_parameters():
        if name.endswith("_proj.weight"):
            _, _, layer, _, projection, _ = name.split(".")
            a, b = (policy.params[projection[:-5]][part][int(layer)] for part in "ab")
            weight.data += torch.tensor(3 / 2 * b @ a)
    rollout = tiny.sample(policy, prompts)
    response = rollout.tokens[0, 0].tolist()
    logp = model(torch.tensor([[5, 6, 7, *response]])).logits[0, 2:-1, :261].log_softmax(-1)
    assert_close(rollout.logp[0, 0], logp[range(5), response].detach().numpy(), 1e-4)
    assert_close(tiny.score(policy, rollout).logp, rollout.logp, 1e-4)


@pytest.fixture(scope="module")
def adapted(model_folder):
    return randomised(policies.language_model(model_folder, max_new_tokens=4, lora_rank=2))


@pytest.fixture(scope="module")
def task():
    rows = [{"prompt": "x" * (1 + i)} for i in range(12)]
    return tasks.TextTask(rows, [low_ids], held_out=[{"prompt": "y" * (1 + i)} for i in range(5)])


@pytest.fixture(scope="module")
def alone(adapted, task):
    return train(methods.grpo, adapted, task, steps=6, lr=0.03, seed=1, mesh=ONE, progress=False)


def test_the_reference_is_the_starting_adapter_and_the_base_stays_frozen(
    adapted, alone, model_folder
):
    bare = policies.language_model(model_folder, max_new_tokens=4)
    rollout = tiny.sample(adapted, tiny.prompts([5, 6]))
    assert np.abs(tiny.score(bare, rollout).logp - rollout.logp).max() > 0.05
    assert alone.metrics["kl_reference"][0] < 1e-9
    assert alone.metrics["kl_reference"][-1] > 1e-3
    assert_close(alone.policy.base, bare.params, 0)


def test_a_lane_with_host_rewards_is_that_run_alone(adapted, task, alone):
    runs = sweep(methods.grpo, adapted, task, steps=6, grid={"lr": [0.01, 0.03, 0.1]}, seeds=2)
    lane = runs.metrics.sel(lr=0.03, seed=1)
    for name, values in untimed(alone.metrics).items():
        assert_close(lane["logged/lr" if name == "lr" else name].values, values, 1e-3)
    assert_close(lane["held_out"].values, alone.held_out[-1]["reward"])
    assert_close(runs.policy(lr=0.03, seed=1).params, alone.policy.params, 1e-3)
    assert runs.policy(lr=0.01, seed=0).base is adapted.base


def test_lanes_resample_on_the_host_as_they_would_alone(adapted):
    def sometimes(completion_ids, number):
        return [ids[0] * (n % 2) for ids, n in zip(completion_ids, number, strict=True)]

    task = tasks.TextTask([{"prompt": "x", "number": i} for i in range(12)], [sometimes])
    options = {"steps": 3, "prompts": 2, "progress": False}
    runs = sweep(methods.dapo, adapted, task, grid={"lr": [0.01]}, seeds=3, **options)
    assert len(np.unique(runs.metrics["sampling_rounds"].values[0], axis=0)) > 1
    alone = train(methods.dapo, adapted, task, lr=0.01, seed=2, mesh=ONE, **options)
    for name in ("sampling_rounds", "reward", "grad_norm"):
        assert_close(runs.metrics[name].values[0, 2], alone.metrics[name], 1e-3)
