"""The recipes of docs/cookbook.md, read from the page. Numbers from verl are those of 0.9.1."""

import dataclasses
import re
from functools import partial
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import tiny
from jax.flatten_util import ravel_pytree
from peer_batch import BATCH, MASK, OLD, assert_loss
from tiny import ONE, SGD, FirstToken, assert_close, take_step, untimed

from jaxrl_llm import Rollout, Scores, Variable, policies, sweep, tasks, train
from jaxrl_llm.recipes import configure
from jaxrl_llm.tasks.toys.questions import Questions

PAGE = (Path(__file__).parents[2] / "docs/cookbook.md").read_text()
FILES = {
    re.findall(r"^def (\w+)", code, re.MULTILINE)[-1]: code
    for code in re.findall(r"```python\n(.*?)```", PAGE, re.DOTALL)
}
TASK, STEPS = FirstToken(size=8, hopeless=2), 30


def load(recipe, name=None):
    """Each file runs alone, so it must have its own imports."""
    names = {}
    exec(FILES[recipe], names)
    return names[name or recipe]


def learn(name, policy=None, task=TASK, *, swept, **settings):
    """Train with the last of the `swept` values, and check that a sweep's last lane is that run.

    Only the sweep is cut into micro-batches, which must change nothing.
    """
    recipe, policy, (axis, values) = load(name), policy or tiny.table(), swept
    options = {"steps": STEPS, "progress": False} | settings
    run = train(recipe, policy, task, mesh=ONE, micro_batch=64, **options, **{axis: values[-1]})
    runs = sweep(recipe, policy, task, grid={axis: values}, micro_batch=8, **options)
    other, same = (runs.policy(seed=0, **{axis: x}).params for x in values)
    lane = runs.metrics.sel(seed=0, **{axis: values[-1]})
    assert_close(same, run.policy.params, 1e-4)
    for name, values in untimed(run.metrics).items():
        may_be_empty = name.startswith("collect/")  # a mean over a call that sampled nothing
        np.testing.assert_allclose(lane[name], values, 1e-4, 1e-4, equal_nan=may_be_empty)
    assert np.abs(ravel_pytree(other)[0] - ravel_pytree(same)[0]).max() > 0.01
    if task is TASK:
        assert jax.nn.softmax(run.policy.params)[2:, 1].mean() > 0.6
    return run


def test_every_recipe_has_a_test_and_at_most_15_lines():
    assert len(FILES) == PAGE.count("\n## ") == 15
    for name, code in FILES.items():
        assert any(x.startswith(f"test_{name}_") for x in globals())
        assert len(code.splitlines()) <= 15
        assert max(map(len, code.splitlines())) <= 100


def test_kl_cov_is_verls_where_both_choose_the_same_tokens():
    gradient = (
        "-.138146 -.219432 -.062073 -.107588 .02404 .043803 .068697 "
        "-.084366 -.056552 .121024 .068835 .06642"
    )
    assert_loss(load("kl_cov")(share=0.2).loss, -0.26784, gradient)
    learn("kl_cov", swept=("share", [0.0002, 0.2]), lr=0.1)


def test_clip_cov_drops_a_random_share_of_the_tokens_that_verl_would():
    gradient = "0 0 -.125 0 .041667 0 .041667 -.0625 -.0625 .104167 .104167 .104167"
    recipe, keys = load("clip_cov"), jax.random.split(jax.random.key(0), 64)
    assert_loss(recipe(1.0, 0.6, 2.0).loss, 0.145833, gradient, OLD, key=keys[0])

    def slopes(key):
        return jax.grad(lambda x: recipe(0.2, 0.6, 2.0).loss(logp=x, key=key, **BATCH))(OLD)

    dropped = np.array(jax.jit(jax.vmap(slopes))(keys))[:, MASK] == 0
    assert set(dropped.sum(1)) == {2}
    assert dropped.any(0).tolist() == [x == "0" for x in gradient.split()]
    learn("clip_cov", swept=("share", [0.0002, 0.1]), low=0.1, lr=0.1)


def test_decoupled_ppo_is_verls_and_weights_stale_samples_without_clipping_them():
    recipe = load("decoupled")
    gradient = "-.168732 0 -.124146 -.118904 0 .059128 .056244 0 -.037908 .109507 0 0"
    assert_loss(recipe().loss, 0.011542, gradient)

    # Token 1 wins and token 2 loses. The policy gives each 1/3, and the sampler gave 1/9 and 2/3.
    tokens, logp = np.array([[[1], [2]]]), np.log([[[1 / 9], [2 / 3]]])
    stale = Rollout(tiny.prompts([0]), tokens, tokens > 0, logp, tokens[..., 0] > 0, 2.0 - tokens)
    change = take_step(configure(recipe, **SGD), tiny.table(1, 1), stale)[0]
    scores = np.eye(3) - 1 / 3
    assert_close(change[0], 0.5**0.5 * (2 * scores[1] - 0.5 * scores[2]) / 2)
    learn("decoupled", swept=("lr", [0.01, 0.1]))


def test_adaptive_kl_is_verls_controller_and_scales_the_kl_term():
    method = load("adaptive_kl")(horizon=100)
    (beta, adapt), seen = method.variables["beta"], []
    for kl in (0, 0.009, 0.011, 0.5):
        beta = adapt(beta, {"kl_reference": kl}, np.ones((4, 8, 3), bool))
        seen.append(beta)
    assert_close(seen, [0.03744, 0.03624192, 0.03740166, 0.03979537], 1e-7)

    swept = ("target", [0.001, 0.3])
    metrics = learn("adaptive_kl", swept=swept, horizon=100, lr=0.2, prompts=8).metrics
    beta, kl = metrics["variable/beta"], metrics["kl_reference"]
    assert set(np.sign(np.diff(beta))) == {-1, 1}
    assert_close(np.sign(np.diff(beta)), np.sign(kl - 0.3)[:-1])
    given = {"logp": OLD, **BATCH, "advantages": np.zeros((2, 2))}
    gap = BATCH["ref_logp"] - OLD
    wanted = 3 * np.nanmean(np.expm1(gap) - gap, -1).mean()
    assert_close(jax.jit(lambda: method.loss(beta=3.0, **given))(), wanted)


def test_reset_reference_brings_the_divergence_to_0_just_when_it_passed_the_limit():
    run = learn("reset_reference", swept=("limit", [9.0, 0.05]), kl_coef=0.5, lr=0.1, prompts=8)
    kl = run.metrics["kl_reference"]
    assert (kl[1:] < 1e-9).tolist() == (kl[:-1] > 0.05).tolist()
    assert 2 < (kl > 0.05).sum() < STEPS / 2


def test_retire_solved_leaves_only_the_hopeless_prompts():
    run = learn("retire_solved", swept=("solved", [2.0, 0.8]), lr=0.3)
    left, visits = run.metrics["curriculum/prompts"], run.variables["visits"]
    assert (left[0], left[-1], np.diff(left).max()) == (8, 2, 0)
    assert (run.variables["past_rewards"] >= 0.8).tolist() == [False] * 2 + [True] * 6
    assert visits[:2].min() > 2 * visits[2:].max()
    assert not run.metrics["reward"][left == 2].any()


def test_process_rewards_teach_each_step_and_credit_only_what_came_before(model_folder):
    model = policies.language_model(model_folder, max_new_tokens=11).replace(stop_ids=())
    wrong, right = (np.array(model.tokenizer.encode(x)) for x in ("1+1=3 2+2=5", "1+1=2 2+2=4"))

    class TwoSums(type(model), kw_only=True):
        """Each token has a logit for being that of `right`, which matters where they differ."""

        def sample(self, prompts, key, group, greedy=False):
            shape = (len(prompts.ids), group, 11)
            tokens = jnp.where(jax.random.logistic(key, shape) < self.params, right, wrong)
            rollout = Rollout(prompts, tokens, tokens >= 0, None, tokens[..., 0] >= 0)
            return rollout._replace(logp=self.score(rollout).logp)

        def score(self, rollout):
            logp = jax.nn.log_sigmoid(jnp.where(rollout.tokens == right, 1, -1) * self.params)
            return Scores(logp * (right != wrong), 0 * logp)

    fields = {x.name: getattr(model, x.name) for x in dataclasses.fields(model)}
    sums = load("process", "sums")
    assert sums(["So 2 + 2 = 5, 10+1=11", "No"]) == [[(3, 12, -1), (14, 21, 1)], []]
    policy = TwoSums(**fields | {"params": jnp.zeros(11)})
    task = tasks.TextTask([{"prompt": x} for x in "ABCD"], [sums])
    run = learn("process", policy, task, swept=("gamma", [0.5, 1.0]), steps=8, **SGD | {"lr": 8.0})
    assert jax.nn.sigmoid(run.policy.params)[right != wrong].min() > 0.8

    earned, returns = (
        np.array([[[0, 1, 0, -1], [0, -1, 0, -1]]]),
        [[0, 0, -1, -1], [-2, -2, -1, -1]],
    )
    got = jax.jit(load("process")().advantage)(earned.sum(-1), earned, np.ones((1, 2, 4), bool))
    assert_close(got[0], (np.array(returns) + 1) / np.std(returns, ddof=1))


class Chain(tiny.Table, kw_only=True):
    """Two tokens. Row 3 has the first one's logits, and the first one picks the second's row."""

    def sample(self, prompts, key, group, greedy=False):
        noise = jax.random.gumbel(key, (2, len(prompts.ids), group, 3))
        first = (self.params[3] + noise[0]).argmax(-1)
        tokens = jnp.stack([first, (self.params[first] + noise[1]).argmax(-1)], -1)
        rollout = Rollout(prompts, tokens, tokens >= 0, None, first >= 0)
        return rollout._replace(logp=self.score(rollout).logp)

    def score(self, rollout):
        first, logp = rollout.tokens[..., 0], jax.nn.log_softmax(self.params)
        rows = jnp.stack([jnp.full_like(first, 3), first], -1)
        return Scores(logp[rows, rollout.tokens], -(jnp.exp(logp) * logp).sum(-1)[rows])


def test_confident_learns_the_opening_that_leads_to_certainty_against_the_reward():
    policy = Chain(params=jnp.zeros((4, 3)).at[2, 0].set(4), max_new_tokens=2)
    swept = ("kl_coef", [1.0, 0.001])
    run = learn("confident", policy, FirstToken(size=8), swept=swept, lr=0.2, steps=10)
    assert jax.nn.softmax(run.policy.params[3])[2] > 0.9
    assert run.metrics["entropy"][-1] < run.metrics["entropy"][0] / 2
    assert load("confident")().reward_free


def test_opo_is_verls_and_leaves_out_a_missing_reward():
    advantage = jax.jit(load("opo")().advantage)
    got = advantage(np.array([[1, 0], [0.25, 1]]), MASK)
    assert_close(got, np.array([[0.4286, -0.5714], [-0.45, 0.3]]), 1e-4)
    got = advantage(np.array([[1, 0, np.nan, 0]]), MASK.reshape(1, 4, 4))
    assert_close(got, np.array([[0.6, -0.4, 0, -0.4]]))
    learn("opo", swept=("lr", [0.01, 0.1]))


class WeightedQuestions(Questions):
    def columns(self):
        return super().columns() | {"weight": jnp.arange(self.size) % 3}


def questions(**options):
    return WeightedQuestions(**vars(tasks.questions(8, length=3, held_out=0, **options)))


def learn_and_resume(name, task, tmp_path, *, swept, eps=1e-3, **settings):
    """As `learn`, and check that a run that is stopped halfway ends with the same bits.

    With its usual `eps`, Adam would make whole steps of gradients that are only rounding.
    """
    settings["optimizer"] = partial(optax.adam, eps=eps)
    run = learn(name, task.policy(), task, swept=swept, **settings)
    options = {"mesh": ONE, "micro_batch": 64, "out": tmp_path, "progress": False}
    method = configure(load(name), **settings, **{swept[0]: swept[1][-1]})
    for steps in (STEPS // 2, STEPS):
        resumed = train(method, task.policy(), task, steps=steps, **options)
    assert_close((resumed.policy.params, resumed.variables), (run.policy.params, run.variables), 0)
    return run


def test_weighted_scales_each_prompts_advantages(tmp_path):
    rewards = np.float32([[1, 0], [0, 1]])
    got = load("weighted")(power=2).advantage(rewards, np.array([3, 0.5]))
    assert_close(got, 0.5**0.5 * np.array([[9, -9], [-0.25, 0.25]]))
    run = learn_and_resume("weighted", questions(), tmp_path, swept=("power", [0.5, 2.0]), lr=0.1)
    highest = 7 / 8**0.5  # GRPO's, for one success in a group
    assert 2 * highest < run.metrics["advantage_max"].max() < 4.001 * highest


def test_luffy_learns_what_the_policy_never_solves(tmp_path):
    task = questions(success=[1e-5])
    run = learn_and_resume("luffy", task, tmp_path, swept=("gamma", [0.001, 0.1]), lr=0.5, eps=1e-6)
    usual = train("grpo", task.policy(), task, steps=STEPS, lr=0.5, mesh=ONE, progress=False)
    assert run.metrics["reward"][0] == usual.metrics["reward"].max() == 0
    assert run.metrics["reward"][-5:].mean() > 0.5

    # The slope of p / (p + gamma) in log p is a quarter at p = gamma.
    logp, expert = jnp.log(jnp.array([[0.1], [0.1]])), np.array([True, False])
    given = {"old_logp": logp, "advantages": np.ones(2), "mask": np.ones((2, 1), bool)}
    slopes = jax.grad(lambda x: load("luffy")().loss(logp=x, expert=expert, **given))(logp)
    assert_close(slopes[:, 0], np.array([-0.25, -1]) / 2)


def test_replay_keeps_right_answers_and_shows_them_again(tmp_path):
    task = questions(success=[0.1])
    run = learn_and_resume("replay", task, tmp_path, swept=("enough", [2.0, 1.0]), lr=0.05)
    assert (run.variables["solved"] == task.columns()["solution"]).all()
    assert run.metrics["responses"][[0, -1]].tolist() == [32, 36]


def test_vineppo_credits_each_token_with_the_change_in_its_exact_value(tmp_path):
    task, method = questions(success=[0.4]), load("vineppo")(every=1, tries=2000)
    kept = {"tokens": jnp.zeros((8, 8, 3), int), "gain": jnp.zeros((8, 8, 3))}

    def keep(kept, ids, tokens, gain):
        return {
            "tokens": kept["tokens"].at[ids].set(tokens),
            "gain": kept["gain"].at[ids].set(gain),
        }

    method = dataclasses.replace(method, prompts=8, variables={"kept": Variable(kept, keep)})
    kept = train(method, task.policy(), task, steps=1, mesh=ONE, progress=False).variables["kept"]
    # Each token is right with the same chance, so the value is a power of that until one is wrong.
    lengths, t = np.asarray(task.lengths)[:, None, None], np.arange(4)
    right = np.pad(
        kept["tokens"] == task.answers[:, None], ((0, 0), (0, 0), (1, 0)), constant_values=1
    )
    values = (right | (t > lengths)).cumprod(-1) * 0.4 ** np.maximum(1 - t / lengths, 0)
    assert_close(kept["gain"], np.diff(values), 0.05)
    learn_and_resume("vineppo", task, tmp_path, swept=("lr", [0.01, 0.1]), every=1)


def test_adaptive_group_samples_as_many_as_ties_call_for(tmp_path):
    task = questions(success=[0.1])
    run = train(
        load("adaptive_group"), task.policy(), task, steps=50, lr=0, prompts=16, progress=False
    )
    tied = [0.1**n + 0.9**n for n in (4, 8, 12, 16)]
    assert_close(run.metrics["responses"].mean() / 16, 4 * (1 + sum(tied[:3])), 0.04)
    assert_close(run.metrics["tied_groups"].mean(), tied[3], 0.04)
    learn_and_resume("adaptive_group", task, tmp_path, swept=("lr", [0.01, 0.1]))


def test_self_distill_matches_the_policy_after_the_privileged_prompt(model_folder, tmp_path):
    policy = policies.language_model(model_folder, max_new_tokens=1)
    policy = policy.replace(
        params=jax.tree.map(lambda x: x * (1 + 9 * (x.std() < 0.1)), policy.params)
    )
    rows = [{"prompt": "Say it.", "solution": "It is this."}]
    task = tasks.TextTask(rows, [], held_out=[{"prompt": "Now say it.", "solution": "It is this."}])
    options = {"steps": 4, "prompts": 1, "group": 2, "lr": 0.003, "progress": False}
    run = train(load("self_distill"), policy, task, mesh=ONE, **options)

    def chances(text):
        rollout = tiny.sample(policy, policy.encode([text], chat=False), group=1)
        return np.float64(
            jax.nn.softmax(policy.token_logits(rollout)[0, 0, 0, : policy.vocabulary])
        )

    p, q = chances("Say it."), chances("Say it.\n\nReference solution: It is this.\n")
    wanted = sum((x * np.log(2 * x / (p + q))).sum() for x in (p, q)) / 2
    assert wanted > 0.01
    assert_close(run.metrics["loss"][0], wanted, 1e-4)
    assert run.metrics["loss"][-1] < 0.9 * wanted
    assert run.held_out[0]["kl_teacher"] > 0

    runs = sweep(load("self_distill"), policy, task, grid={"beta": [0.1, 0.5]}, **options)
    assert_close(runs.metrics["loss"].sel(seed=0, beta=0.5).values, run.metrics["loss"], 1e-4)
    for steps in (2, 4):
        resumed = train(
            load("self_distill"), policy, task, mesh=ONE, out=tmp_path, **options | {"steps": steps}
        )
    assert_close(resumed.policy.params, run.policy.params, 0)
