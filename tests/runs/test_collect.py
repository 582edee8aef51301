"""Methods that make their own batch, on device tasks and with a tiny language model."""

import json
import shutil
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import talker
import tiny
from tiny import ONE, SGD, assert_close, untimed

from jaxrl_llm import (
    InputError,
    Method,
    Rollout,
    Variable,
    advantages,
    join,
    learner,
    losses,
    methods,
    plan,
    policies,
    report,
    sweep,
    tasks,
    train,
)
from jaxrl_llm.planning.programs import Step
from jaxrl_llm.rollouts.updating import Updater
from jaxrl_llm.sampling.compiler import Compiler
from jaxrl_llm.step.experience import select
from jaxrl_llm.step.setup import Setup
from jaxrl_llm.step.sizes import Sizes
from jaxrl_llm.tasks.columns import of_task

QUESTIONS = tasks.questions(16, length=3)
ROWS = [
    {"prompt": f"Question {i}", "solution": "" if i == 3 else "xyz"[: 1 + i % 3], "level": i % 4}
    for i in range(8)
]


def plain(engine, prompts):
    return engine.sample(prompts)


def method_with(collect, advantage=advantages.dr_grpo, **settings):
    return Method(advantage, losses.clipped(), collect=collect, **settings)


def on_questions(method, steps=3, **options):
    options = {"lr": 0.1, "mesh": ONE, "progress": False} | options
    return train(method, QUESTIONS.policy(), QUESTIONS, steps=steps, **options)


def made_up(count=2, group=3, seed=0):
    rng = np.random.default_rng(seed)
    mask = np.arange(4) < rng.integers(1, 5, (count, group, 1))
    tokens, rewards = rng.integers(1, 3, mask.shape) * mask, rng.normal(size=(count, group, 1))
    prompts = tiny.prompts(*[[1]] * count)
    return Rollout(prompts, tokens, mask, np.log(1 / 3) * mask, mask[..., 0], np.float32(rewards))


def test_joining_and_selecting_move_whole_responses():
    a, b = made_up(), made_up(group=2, seed=1).with_inputs(expert=True, level=np.array([3, 4]))
    both = join(a, b)
    assert both.inputs["expert"].tolist() == [[False] * 3 + [True] * 2] * 2
    assert both.inputs["level"].tolist() == [[0, 0, 0, 3, 3], [0, 0, 0, 4, 4]]
    assert_close(both.take(np.array([3, 4])), b)

    rewards = np.hstack([a.rewards, b.rewards])[..., 0]
    assert_close(both.best(2).total, -np.sort(-rewards)[:, :2])
    kept = both.where(rewards > 0)
    assert (kept.present == (rewards > 0)).all()
    assert (kept.responses[rewards <= 0] == -1).all()
    assert_close(kept.best().total[:, 0], rewards.max(1))

    stacked = join(a, b, axis=0)
    assert stacked.present.tolist() == [[True] * 3] * 2 + [[True, True, False]] * 2
    assert_close(stacked.take(np.array([2, 3]), axis=0).take(np.arange(2)), b)
    cut = a.prefixes(np.array([0, 2]))
    assert (cut[:, :, 0] == -1).all()
    assert (cut[:, :, 1] == np.where(a.mask & (np.arange(4) < 2), a.tokens, -1)).all()


@pytest.mark.parametrize("name", ["grpo", "rloo", "dcpo", "bnpo", "reinforce-pp", "dpo", "ppo"])
def test_empty_places_change_neither_the_update_nor_the_metrics(name):
    rollout = made_up()
    rollout = rollout._replace(rewards=np.float32(jax.nn.sigmoid(rollout.rewards)))
    wider = join(rollout.where(False), rollout, rollout.where(False)).take(
        np.array([0, 3, 1, 4, 5])
    )
    options = SGD | ({"critic_warmup": 0} if name == "ppo" else {})
    method = methods.named(name)(**options)
    (change, metrics, _), (other, same, _) = (
        tiny.take_step(method, tiny.table(4, 4), x) for x in (rollout, wider)
    )
    assert np.abs(change).max() > 1e-3
    assert_close(other, change)
    assert_close(same, metrics)


@pytest.mark.parametrize("options", [{}, {"sampling_rounds": 3, "group": 2, "lag": 1}])
def test_the_plain_function_is_the_plain_method(options):
    usual, own = (on_questions(method_with(x), **options) for x in (None, plain))
    assert_close(own.policy.params, usual.policy.params, 1e-6)
    assert_close({x: own.metrics[x] for x in untimed(usual.metrics)}, untimed(usual.metrics), 1e-6)


def test_continuations_have_the_chance_that_the_policy_gives_them():
    task = tasks.questions(4, length=3, seed=2, success=[0.3])
    policy, ids = task.policy(), jnp.arange(4)

    def collect(engine, prompts, solution):
        more = engine.sample(prompts, 4000, prefixes=solution[:, :1])
        return more.with_inputs(chance=more.total.mean(1))

    seen = Variable(jnp.zeros, lambda old, ids, chance: old.at[ids].set(chance[:, 0]))
    method = method_with(collect, variables={"seen": seen}, prompts=4)
    state, metrics = (step := learner(method, policy, task)).step(step.init(0))
    first = jax.nn.softmax(policy.logits(ids))[ids, 0, task.answers[:4, 0]]
    assert len(set(task.lengths[:4].tolist())) > 1
    assert_close(state.own["seen"], task.success(policy)[:4] / first, 0.02)
    assert_close(metrics["length"], task.lengths[:4].mean() - 1)


def test_logged_rewards_and_past_rewards_describe_the_samples_and_not_the_batch():
    def collect(engine, prompts, solution, past_rewards):
        return join(engine.sample(prompts).best(2), engine.given(prompts, solution))

    def watch(past_rewards):
        return jnp.ones_like(past_rewards)

    usual, own = (on_questions(method_with(x, curriculum=watch), 1) for x in (None, collect))
    for name in ("reward", "length", "truncated", "generated_tokens"):
        assert_close(own.metrics[name], usual.metrics[name])
    np.testing.assert_allclose(own.variables["past_rewards"], usual.variables["past_rewards"])
    assert own.metrics["reward"] < own.metrics["collect/2/reward"] == 1
    assert (own.metrics["responses"], own.metrics["collect/1/responses"]) == (12, 32)


def test_remax_gets_its_greedy_response_beside_a_batch_of_its_own():
    def advantage(rewards, greedy_rewards, ids):
        policy = QUESTIONS.policy()
        right = policy.logits(ids).argmax(-1) == QUESTIONS.answers[ids]
        is_right = (right | (jnp.arange(3) >= QUESTIONS.lengths[ids, None])).all(-1)
        return jnp.ones_like(rewards) * (greedy_rewards == is_right)[:, None]

    run = on_questions(method_with(lambda e, p: e.sample(p, 3), advantage, prompts=16), 1)
    assert (run.metrics["advantage_min"], run.metrics["responses"]) == (1, 48)


def test_groups_of_different_prompts_are_not_joined_in_silence():
    def collect(engine, prompts):
        return join(engine.sample(prompts), engine.sample(engine.prompts(prompts.ids[::-1])))

    with pytest.raises(InputError, match="joined responses to different prompts"):
        on_questions(method_with(collect))


@pytest.mark.parametrize(("ids", "token"), [(16, 0), (0, 4)])
def test_an_id_that_does_not_exist_stops_the_run(ids, token):
    def collect(engine, prompts):
        return engine.given(engine.prompts(prompts.ids + ids), jnp.full((4, 2, 3), token))

    with pytest.raises(InputError, match="id that does not exist"):
        on_questions(method_with(collect))


def test_texts_are_put_end_to_end_and_an_unused_group_is_pointed_out(capsys):
    def collect(engine, prompts):
        heads = jnp.array([[[1, -1], [-1, -1]]] * 4)
        texts = engine.text(prompts, heads, jnp.full((4, 1), 2), heads, jnp.full((4, 1), 3))
        assert texts.shape == (4, 2, 3)
        return engine.sample(prompts, 2).with_inputs(text=texts)

    kept = Variable(jnp.zeros((2, 3), int), lambda _, text: text[0])
    run = on_questions(method_with(collect, variables={"kept": kept}), 1, group=5)
    assert run.variables["kept"].tolist() == [[1, 2, 1], [2, 3, -1]]
    assert capsys.readouterr().err.count("group is 5, but the collect function") == 1
    with pytest.raises(InputError, match="would gain nothing from teacher_sees"):
        on_questions(methods.distill(teacher_sees="solution"))


def low_ids(completion_ids):
    return [np.mean(np.array(ids) < 128) for ids in completion_ids]


def length(completion_ids):
    return [len(ids) for ids in completion_ids]


TASK = tasks.TextTask(ROWS, [low_ids], monitors=[length])


@pytest.fixture(scope="module")
def policy(model_folder):
    return policies.language_model(model_folder, max_new_tokens=6)


def everything(cutoff=0.5):
    """Samples, given text, prefixes, unused places, other prompts and a buffer."""

    def collect(engine, prompts, solution, level, last):
        own, shown = engine.sample(prompts, 3), engine.given(prompts, solution)
        more = engine.sample(prompts, 1, prefixes=own.prefixes(2), where=own.total < cutoff)
        old = engine.given(engine.prompts(last["ids"]), last["responses"])
        new = join(own, shown.with_inputs(expert=True), more).with_inputs(harder=level + 1)
        return join(new, old.with_inputs(harder=1), axis=0)

    def remember(last, rollout):
        best = rollout.take(jnp.arange(4), axis=0).best(2)
        return {"ids": best.prompts.ids, "responses": best.responses}

    def advantage(rewards, harder):
        return harder * advantages.dr_grpo(rewards)

    start = {"ids": jnp.zeros(4, int), "responses": jnp.full((4, 2, 6), -1)}
    loss = losses.clipped().weighted(lambda expert, level: jnp.where(expert, 0.5, 1.0 + level))
    return Method(advantage, loss, collect=collect, variables={"last": Variable(start, remember)})


def on_text(policy, method=everything, task=TASK, **options):
    options = {"steps": 3, "mesh": ONE, "progress": False} | SGD | {"lr": 0.1} | options
    return train(method, policy, task, **options)


@pytest.fixture(scope="module")
def whole(policy, tmp_path_factory):
    """A run, with the rollouts that it trained on."""
    seen, learn = [], Updater.learn
    with mock.patch.object(Updater, "learn", lambda *x: seen.append(x[2].rollout) or learn(*x)):
        return on_text(policy, out=tmp_path_factory.mktemp("whole")), seen


def test_a_text_batch_holds_what_was_asked_for(policy, whole):
    run, (first, second, _) = whole
    tokenizer, scores = policy.tokenizer, tiny.score(policy, first)
    assert_close(first.logp, scores.logp, 1e-4)  # of sampled, continued and given tokens alike
    assert_close(first.entropy * first.mask, scores.entropy, 1e-4)
    assert not first.present[4:].any()
    for i, id in enumerate(first.prompts.ids[:4]):
        text, written = ROWS[id]["solution"], first.tokens[i, 3][first.mask[i, 3]].tolist()
        assert written == (tokenizer.ids(text + "<|im_end|>") if text else [])
        assert first.finished[i, 3] == first.present[i, 3] == bool(text)
    went_on = first.present[:4, 4:]
    assert (went_on == (first.total[:4, :3] < 0.5)).all()
    assert 0 < went_on.sum() < went_on.size
    assert (first.tokens[:4, 4:, :2] == first.tokens[:4, :3, :2])[went_on].all()
    assert not first.mask[:4, 4:, :2].any()
    for rollout in (first, second):  # a reward sees the prefix too
        ids = [x[x >= 0].tolist() for x in np.asarray(rollout.responses)[rollout.present]]
        assert_close(rollout.total[rollout.present], np.array(low_ids(ids)))
    best = first.take(np.arange(4), axis=0).best(2)
    assert (second.prompts.tokens[4:] == first.prompts.tokens[:4]).all()
    assert (second.responses[4:, :2] == best.responses).all()

    own = first.take(np.arange(4), axis=0).take(np.arange(3))
    logged = {name: x[0] for name, x in run.metrics.items()}
    assert_close(logged["reward"], own.total.mean())
    assert_close([logged["length"], logged["monitor/length"]], [own.lengths.mean()] * 2)
    assert logged["generated_tokens"] == own.mask.sum() + first.mask[:4, 4:].sum()


def test_the_logged_tokens_are_those_of_the_first_group_with_their_advantages(whole):
    run, (first, *_) = whole
    table, places = report.samples(run.out, step=1), np.flatnonzero(first.present[0])
    wanted = (first.inputs["harder"] * advantages.dr_grpo(first.total))[0]
    lines = [json.loads(x) for x in (run.out / "samples.jsonl").read_text().splitlines()]
    assert len(table) == len(places) > 4
    for place, line, (_, row) in zip(places, lines, table.iterrows(), strict=False):
        trained = first.mask[0, place, : first.lengths[0, place]]
        assert row["ids"].tolist() == first.tokens[0, place, : len(trained)].tolist()
        assert (row["trained"] == trained).all()
        assert_close(row["logp"][trained], first.logp[0, place][first.mask[0, place]])
        assert_close(row["advantage"][trained], np.full(trained.sum(), wanted[place]))
        assert line.get("given", False) == line["inputs"]["expert"] == (place == 3)
        assert line.get("monitors") == ({"length": len(trained)} if place <= 3 else None)
        assert_close(line["rewards"]["low_ids"], first.total[0, place])


@pytest.mark.parametrize("lag", [0, 1])
def test_a_text_run_resumes_exactly(policy, whole, tmp_path, lag):
    unbroken = on_text(policy, lag=1, out=tmp_path / "whole") if lag else whole[0]
    on_text(policy, steps=2, lag=lag, out=tmp_path / "parts")
    resumed = on_text(policy, lag=lag, out=tmp_path / "parts")
    assert_close(
        (resumed.policy.params, resumed.variables), (unbroken.policy.params, unbroken.variables), 0
    )
    np.testing.assert_equal(untimed(resumed.metrics), untimed(unbroken.metrics))
    for name in (
        "samples.jsonl",
        *(f"tokens/{x.name}" for x in (resumed.out / "tokens").iterdir()),
    ):
        assert (resumed.out / name).read_bytes() == (unbroken.out / name).read_bytes()
    for step in range(1, 4 - lag):  # with a lag, the advantages come a step later
        table = report.samples(resumed.out, step=step)
        assert [len(x) for x in table["advantage"]] == [len(x) for x in table["ids"]]
        assert all(np.isfinite(x).any() for x in table["advantage"])


def test_a_lane_and_a_mesh_give_the_run_on_one_device(policy, whole):
    run = whole[0]
    options = {"steps": 3, "progress": False} | SGD | {"lr": 0.1}
    runs = sweep(everything, policy, TASK, grid={"cutoff": [0.0, 0.5]}, **options)
    assert_close(runs.policy(seed=0, cutoff=0.5).params, run.policy.params, 1e-4)
    lane, wanted = runs.metrics.sel(seed=0, cutoff=0.5), untimed(run.metrics)
    np.testing.assert_allclose([lane[x] for x in wanted], [*wanted.values()], 1e-3, 1e-4)
    assert (runs.metrics.sel(cutoff=0.0)["collect/3/responses"] == 0).all()
    spread = on_text(policy, mesh={"fsdp": 2, "tensor": 2})
    assert_close(spread.policy.params, run.policy.params, 1e-4)


def test_only_the_wanted_episodes_are_played(tmp_path):
    policy = policies.language_model(
        talker.save(tmp_path), max_new_tokens=24, max_prompt_tokens=200
    )
    started = []

    class Game:
        def reset(self, seed):
            started.append(seed)
            return f"Game {seed % 97}", {}

        def step(self, reply):
            return "Again", float("7" in reply), "7" in reply, False, {}

    def collect(engine, prompts):
        later = engine.sample(prompts, 2, where=jnp.array([[1, 0], [0, 0], [1, 1], [0, 1]]))
        return join(later, engine.sample(prompts, 1))

    task = tasks.TextTask([{"prompt": ""}] * 4, environment=Game, max_turns=2)
    before = []
    run = on_text(
        policy,
        method_with(collect),
        task,
        steps=2,
        callbacks=[lambda *_: before.append(len(started))],
    )
    assert before[1] - before[0] == run.metrics["responses"][1] == 8
    assert run.metrics["kl_sampler"].max() < 1e-8  # so each response is under its own prompt
    with pytest.raises(InputError, match="takes no prefixes and no given responses"):
        on_text(policy, method_with(lambda engine, prompts: engine.given(prompts, "7")), task)


def branches(engine, prompts):
    own = engine.sample(prompts)
    return engine.sample(prompts) if own.total.max() == 0 else own


def in_a_scan(engine, prompts):
    return jax.lax.map(lambda _: engine.sample(prompts), jnp.arange(2))


def misspelt(engine, prompts, soluton):
    return engine.given(prompts, soluton)


def numbers_as_text(engine, prompts, level):
    return engine.given(prompts, level)


LINE = branches.__code__.co_firstlineno + 2


@pytest.mark.parametrize(
    ("collect", "message"),
    [
        (branches, rf"branches \(.*test_collect.py, line {LINE}\).*`where` in place of `if`"),
        (in_a_scan, "cannot be called inside jit"),
        (misspelt, "takes soluton.*columns are: solution, level"),
        (numbers_as_text, r"not int32\[4\].*annotate its parameter as str"),
        (lambda e, p, solution: e.given(p, f"It is {solution}"), "an f-string cannot hold it"),
        (lambda e, p, solution: solution.split("."), r"text \(solution\) arrives as token ids"),
        (lambda engine: None, r"must take \(engine, prompts\)"),
        (lambda engine, prompts: None, r"line \d+\).*It returned None"),
        (lambda engine, prompts: [engine.sample(prompts)], "It returned a list"),
        (lambda engine, prompts: engine.sample(8), "first argument is a batch of prompts"),
        (lambda engine, prompts: engine.sample(prompts, 0), "count must be a whole number"),
        (lambda e, p: e.sample(p, where=jnp.ones(3, bool)), r"where has shape \(3,\)"),
        (lambda e, p: e.sample(p)._replace(rewards=jnp.ones(4)), r"rewards is float32\[4\]"),
        (lambda e, p: e.sample(p).with_inputs(mask=1), "There is an input mask already"),
        (lambda e, p: e.sample(p).with_inputs(x=jnp.ones(8)), r"input x has shape \(8,\)"),
        (lambda e, p: e.sample(p).take(jnp.ones(8, bool)), "For a condition, use where"),
        (lambda e, p: join(e.sample(p), e.sample(e.prompts(p.ids[:2]))), "give axis=0"),
        (lambda e, p: e.sample(p, 1), "a group of 1 gives it no signal"),
        (lambda e, p: e.sample(p).nothing, "AttributeError"),
    ],
)
def test_an_unusable_function_is_refused_before_anything_compiles(
    policy, on_host, collect, message
):
    on_host(Compiler, "compile", lambda *_, **__: pytest.fail("It compiled."))
    with pytest.raises(InputError, match=message):
        on_text(policy, method_with(collect))


def test_tokens_and_columns_reach_advantages_and_terms_with_their_types():
    def advantage(rewards, weight, tokens, eps=0.0):
        return weight[:, None] * (tokens[..., 0] == 1) + eps

    def term(logp, advantages, tokens, is_hard, level):
        return -logp * advantages * jnp.array([1.0, 2, 3])[tokens] * ~is_hard * level

    cells = {"Weight": ("0.5", "2"), "is_hard": ("FALSE", "true"), "level": (3.0, 1), "eps": (9, 9)}
    rows = [{"prompt": "x"} | {name: x[i] for name, x in cells.items()} for i in range(2)]
    method, rollout = Method(advantage, losses.per_token(term), **SGD), made_up()
    step = learner(method, tiny.table(2, 4), tasks.TextTask(rows, [low_ids]))
    state, _ = step.update(step.init(), rollout)
    tokens, mask = rollout.tokens[0], rollout.mask[0]
    weights = 0.5 * (tokens[:, :1] == 1) * (1 + tokens) * 3 * mask / rollout.mask.sum()
    assert weights.any()
    assert_close(state.params[0], (weights[..., None] * (np.eye(3)[tokens] - 1 / 3)).sum((0, 1)))
    assert not state.params[1].any()

    rows[1]["Weight"] = "0,5"
    with pytest.raises(InputError, match="column weight as a number, and row 2 has '0,5'"):
        learner(method, tiny.table(2, 4), tasks.TextTask(rows, [low_ids]))


def test_a_term_on_pairs_reads_a_column():
    loss = losses.per_pair(lambda logp, its_logps: (logp[:, 1] - logp[:, 0]) * its_logps[:, 0])
    method, margin = Method(None, loss), np.float32([2, 0])
    setup = Setup.of(
        method,
        tiny.table(2, 4),
        num_prompts=2,
    )
    pairs = select(setup, made_up()).rollout
    sums = pairs.logp.sum(-1)
    _, metrics, _ = tiny.take_step(
        method, tiny.table(2, 4), made_up().with_inputs(its_logps=margin)
    )
    assert sums[0, 0] != sums[0, 1]
    assert_close(metrics["loss"], ((sums[:, 1] - sums[:, 0]) * margin).mean())


def test_a_plan_counts_the_batch_that_the_function_returns(policy, model_folder, capsys):
    def collect(engine, prompts, solution, level: float):
        return join(engine.sample(prompts, 15).where(level > 1), engine.given(prompts, solution))

    method = Method(lambda rewards, weight: rewards * weight[:, None], losses.clipped())
    sizes = {"max_prompt_tokens": 512, "max_new_tokens": 1024, "compile": False}
    (own,), (usual,), (small,) = (
        plan(method, model_folder, "v5e:1x1", **sizes, **settings)[-1:]
        for settings in ({"collect": collect}, {"group": 16}, {})
    )
    assert capsys.readouterr().err.count("each with 16 responses") == 2
    assert own.seconds["update"] == usual.seconds["update"] > small.seconds["update"]
    step = Step(
        everything(), policy.replace(max_prompt_tokens=16), 1, None, of_task(TASK, everything())
    )
    assert [name for name, _ in step.traced(Sizes.on_devices(4, None, ONE))] == [
        "sampler",
        "update",
    ]


def test_new_rewards_fill_no_empty_place_and_replace_those_of_tokens():
    rollout = made_up()._replace(token_rewards=np.ones((2, 3, 4))).where(np.eye(2, 3))
    assert_close(
        rollout.with_rewards(rollout.total).total[np.eye(2, 3) > 0], rollout.total[np.eye(2, 3) > 0]
    )

    def collect(engine, prompts):
        own = engine.sample(prompts, where=jnp.arange(8)[None] < 4)
        return own._replace(rewards=1 - 0.1 * own.lengths + own.tokens[..., 0])

    logged = on_questions(method_with(collect), 1).metrics
    assert logged["responses"] == 16
    assert abs(logged["advantage_mean"]) < 1e-6 < logged["advantage_std"]


def test_several_calls_and_rounds_count_each_response_once():
    def collect(engine, prompts, past_rewards):
        is_first = jnp.arange(16) == 0
        more = engine.sample(prompts, 1, where=is_first & (prompts.ids < 8))
        return join(engine.sample(prompts, 3), more)

    totals = Variable(jnp.zeros, lambda old, ids, rewards: old.at[ids].set(jnp.nanmean(rewards, 1)))
    method = method_with(collect, variables={"totals": totals}, prompts=16)
    found = on_questions(method, 1).variables
    assert (found["visits"] == 1).all()
    assert_close(found["past_rewards"], found["totals"])

    logged = on_questions(method, 8, sampling_rounds=4).metrics
    rounds, few = logged["sampling_rounds"], logged["collect/1/responses"]
    assert (logged["collect/2/responses"] == 48 * rounds).all()
    assert ((few > 0) & (few < rounds)).any()
    assert (np.isfinite(logged["collect/1/reward"]) == (few > 0)).all()
    tokens = sum(
        np.nan_to_num(logged[f"collect/{n}/length"]) * logged[f"collect/{n}/responses"]
        for n in (1, 2)
    )
    assert_close(tokens, logged["generated_tokens"])
    assert_close(logged["length"] * logged["sampled_responses"], tokens)


def test_a_default_neither_hides_an_attached_input_nor_takes_a_column(policy):
    def collect(engine, prompts):
        return engine.sample(prompts).with_inputs(solution=True)

    def term(logp, solution=False):
        return logp, {"seen": solution + 0 * logp}

    method = Method(None, losses.per_token(term), collect=collect)
    assert on_questions(method, 1).metrics["seen"] == 1
    named = method_with(collect, lambda rewards, solution: rewards * solution)  # also a column
    assert on_text(policy, named, steps=1).metrics["advantage_max"] > 0
    with pytest.raises(InputError, match="column solution as a number, and row 1 has 'x'"):
        on_text(policy, named, collect=plain)

    loss = losses.clipped().weighted(lambda level: level)
    with pytest.raises(InputError, match="would also replace the default of <lambda>'s level"):
        on_text(policy, Method(lambda rewards, level=2: rewards * level, loss))


@pytest.mark.parametrize("template", ["r1", "qwen3"])
def test_a_given_solution_is_an_answer_and_not_a_trace_that_never_ends(
    model_folder, tmp_path, template
):
    folder = shutil.copytree(model_folder, tmp_path / "model")
    tiny.save_tokenizer(folder, template=tiny.THINKING[template])
    texts = [r"It is \boxed{3}", r"<think>Hm.</think>\boxed{3}"]
    task = tasks.TextTask([{"prompt": "1 + 2?", "answer": "3", "solution": texts}], chat=True)
    method = method_with(
        lambda engine, prompts, solution: engine.given(prompts, solution), prompts=1
    )
    policy = policies.language_model(folder, max_new_tokens=48)
    table = report.samples(on_text(policy, method, task, steps=1, out=tmp_path / "run").out)
    first, second = ("".join(x) for x in table["pieces"])
    opening = "<think>\n" * (template == "qwen3")
    assert first == f"{opening}\n</think>\n\n{texts[0]}<|im_end|>"
    assert second.count("</think>") == 1
    assert table["reward/math"].tolist() == [1, 1]
