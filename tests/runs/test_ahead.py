"""Sampling ahead of training, and carrying unfinished groups over."""

import itertools
import shutil
import threading
from unittest import mock

import jax
import numpy as np
import pytest
import tiny
from tiny import ONE, FirstToken, assert_close, untimed

import jaxrl_llm
from jaxrl_llm import InputError, losses, methods, policies, sweep, tasks, train
from jaxrl_llm.method import loss_of
from jaxrl_llm.rollouts import padding
from jaxrl_llm.rollouts.collect import Collector
from jaxrl_llm.rollouts.step_rewards import StepRewards
from jaxrl_llm.rollouts.text_source import TextSource
from jaxrl_llm.rollouts.updating import Updater
from jaxrl_llm.sampling import room
from jaxrl_llm.sampling.engine import _Decoding, _Pace
from jaxrl_llm.storage.formats import saved_steps

ROWS = [{"prompt": f"Question {i}" * (1 + i % 3), "number": i} for i in range(24)]
QUIET = {"mesh": ONE, "progress": False}
CARRYING = {"carry": 7, "sample_batch": 4, "max_staleness": 3}


def low(completion_ids):
    return [sum(ids) / 261 / len(ids) for ids in completion_ids]


def tied(completions):
    return [0.0] * len(completions)


@pytest.fixture(scope="module")
def policy(model_folder):
    return policies.language_model(model_folder, max_new_tokens=24).replace(stop_ids=(*range(25),))


def run(policy, reward=low, **options):
    options = QUIET | {"steps": 5, "prompts": 4, "group": 3, "lr": 3e-3} | options
    return train("rloo", policy, tasks.TextTask(ROWS, [reward]), **options)


def watched(policy, reward=low, **options):
    """A run, each step's rollout, and the weights before each step."""
    seen, weights, learn = [], [policy], Updater.learn

    def note(updater, state, experience, watch):
        seen.append(padding.for_update(updater.data, experience.rollout))
        return learn(updater, state, experience, watch)

    with mock.patch.object(Updater, "learn", note):
        result = run(
            policy, reward, callbacks=[lambda _, __, policy: weights.append(policy)], **options
        )
    return result, seen, weights


def drawn_by(weights, rollout):
    """`[steps, P, G, T]`: whether each token has the log-prob that those weights give it."""
    return np.array([abs(tiny.score(x, rollout).logp - rollout.logp) < 2e-6 for x in weights])


def test_a_batch_is_drawn_by_the_weights_of_lag_steps_before_with_its_usual_prompts(policy):
    _, usual, _ = watched(policy)
    result, seen, weights = watched(policy, lag=2)
    for step, (rollout, other) in enumerate(zip(seen, usual, strict=True)):
        matches = drawn_by(weights, rollout)[:, rollout.mask].all(-1)
        assert np.flatnonzero(matches).tolist() == [max(0, step - 2)]
        assert (rollout.prompts.ids == other.prompts.ids).all()
    assert_close(seen[0], usual[0], 0)
    assert_close(result.metrics["reward"][:3], np.array([x.rewards.mean() for x in seen[2:]]))


def test_on_a_device_task_a_lag_is_a_queue_in_a_loop_of_ones_own():
    class InOrder(FirstToken):
        def prompts(self, ids):
            return super().prompts(ids * 0)

    task, options = InOrder(size=1), {"lr": 0.3, "prompts": 2, "lag": 2}
    result = train("grpo", tiny.table(), task, steps=6, **options, **QUIET)
    loss = methods.grpo().loss.weighted(losses.truncated_importance(2))
    own = jaxrl_llm.Method(methods.grpo().advantage, loss, rescore=True, lr=0.3, prompts=2)
    learner = jaxrl_llm.learner(own, tiny.table())
    state, queue = learner.init(0), []
    for number in range(6 + 2):
        rollout = learner.sample(
            state._replace(position=2 * number), task.prompts(np.zeros(2, int))
        )
        queue.append(rollout._replace(rewards=task.rewards(rollout, None)))
        if number >= 2:
            state, _ = learner.update(state, queue.pop(0))
    assert_close(result.policy.params, state.params)
    plain = train("grpo", tiny.table(), task, steps=6, importance_cap=None, **options, **QUIET)
    assert abs(plain.policy.params - state.params).max() > 1e-2


def test_a_loss_with_a_correction_of_its_own_gets_no_second():
    arrays = {"logp": -np.ones((1, 2)), "old_logp": -np.ones((1, 2)), "advantages": np.ones(1)}
    arrays |= {"sampler_logp": np.array([[-1.5, -3.0]]), "mask": np.ones((1, 2), bool)}
    rho = np.exp([0.5, 2.0])
    for loss, weights in [
        (losses.clipped(), np.minimum(rho, 2)),
        (losses.clipped().weighted(losses.masked_importance()), rho * [1, 0]),
    ]:
        assert_close(
            loss_of(jaxrl_llm.Method(None, loss, lag=1, epochs=2))(**arrays), -weights.mean()
        )


def test_lag_is_swept_like_any_count():
    options = {"steps": 6, "lr": 0.3, "progress": False}
    runs = sweep("dapo", tiny.table(), FirstToken(size=8), grid={"lag": [0, 3]}, seeds=2, **options)
    alone = train("dapo", tiny.table(), FirstToken(size=8), lag=3, seed=1, mesh=ONE, **options)
    assert_close(runs.metrics["loss"][1, 1], alone.metrics["loss"], 1e-4)
    assert not np.allclose(runs.metrics["loss"][0, 1], alone.metrics["loss"])


def test_the_next_batch_is_drawn_while_a_reward_is_computed(policy, on_host):
    draws, draw = threading.Semaphore(0), Collector.sample

    def counted(*args, **options):
        drawn = draw(*args, **options)
        if threading.current_thread() is not threading.main_thread():
            draws.release()
        return drawn

    def waiting(completion_ids, trainer_state):
        assert threading.current_thread() is threading.main_thread()
        if trainer_state.global_step in (1, 2):  # not the batch that fills the queue, nor the last
            assert draws.acquire(timeout=120)
        return low(completion_ids)

    on_host(Collector, "sample", counted)
    run(policy, waiting, lag=1, steps=3)


def test_devices_that_only_sample_give_the_same_run(policy):
    options = {"lag": 1, "steps": 3, "mesh": {"tensor": 2}}
    apart, shared = run(policy, sampler_devices=4, **options), run(policy, **options)
    assert_close(untimed(apart.metrics), untimed(shared.metrics), 1e-4)


def test_the_cache_may_have_room_for_more_groups_than_a_step_trains_on(policy):
    """By default a CPU has a slot for each of these 11 groups. Some steps need no decoding."""
    given, usual = run(policy, carry=7, sample_batch=11, steps=8), run(policy, carry=7, steps=8)
    assert_close(untimed(given.metrics), untimed(usual.metrics))
    drawn = usual.metrics["generated_tokens"] + np.diff(usual.metrics["carried_tokens"], prepend=0)
    assert set(usual.metrics["usage/slot_occupancy"][drawn == 0].tolist()) == {1}


def test_carried_tokens_keep_their_log_probs_and_no_prompt_is_lost(policy):
    result, seen, weights = watched(policy, carry=3, sample_batch=4, keep_cache=False)
    mixed = 0
    for step, rollout in enumerate(seen):
        assert (rollout.finished | rollout.mask.all(-1)).all()
        matches = drawn_by(weights[: step + 1], rollout)
        assert matches.any(0)[rollout.mask].all()
        for response in np.ndindex(rollout.finished.shape):
            steps = matches.argmax(0)[response][rollout.mask[response]]
            mixed += len({*steps}) > 1
    assert mixed > 3
    trained = np.concatenate([x.prompts.ids for x in seen]).tolist()
    order = np.random.default_rng([0, 0]).permutation(len(ROWS))[: 5 * 4 + 3].tolist()
    assert len({*trained}) == 20
    assert {*trained} < {*order}
    assert result.metrics["generated_tokens"].tolist() == [x.mask.sum() for x in seen]


def waits(seen, carry):
    """For each trained group, the steps since its prompt was taken from a first epoch."""
    order = np.random.default_rng([0, 0]).permutation(len(ROWS)).tolist()
    taken = [[max(order.index(i) - carry, 0) // 4 for i in x.prompts.ids] for x in seen]
    return np.arange(len(seen))[:, None] - taken


@pytest.mark.parametrize("mesh", [ONE, {"data": 2}], ids=str)
def test_a_kept_cache_gives_each_token_its_own_context_in_full_slots(policy, mesh):
    """The weights stay as they are. Two devices cannot share the window of 11 prompts equally."""
    result, seen, _ = watched(policy, tied, mesh=mesh, **CARRYING)
    for rollout in seen:
        assert (rollout.finished | rollout.mask.all(-1)).all()
        assert drawn_by([policy], rollout)[0][rollout.mask].all()
    assert result.metrics["staleness"][-1] > 1
    assert result.metrics["carried_tokens"].min() > 0
    on_policy = run(policy, mesh=mesh, sample_batch=4).metrics["usage/slot_occupancy"]
    assert result.metrics["usage/slot_occupancy"].mean() > on_policy.mean() + 0.3


def test_a_kept_cache_stays_in_its_buffers_from_step_to_step(policy, on_host):
    buffers, advance = [], TextSource.advance

    def noted(source, state, at_most):
        buffers.append({x.unsafe_buffer_pointer() for x in jax.tree.leaves(state.sampler.caches)})
        return advance(source, state, at_most)

    on_host(TextSource, "advance", noted)
    run(policy, **CARRYING)
    assert buffers == buffers[:1] * 5


def test_a_full_pool_keeps_carried_responses_right_wherever_decoding_is_cut(policy, monkeypatch):
    """Twelve slots share the room for three whole responses, so some give up theirs."""
    monkeypatch.setattr(room, "_pooled", lambda x, *_: x._replace(pool=6, block=16))
    _, whole, _ = watched(policy, tied, **CARRYING)
    monkeypatch.setattr(_Pace, "measured", lambda *_: _Pace(seconds=0, first_steps=1))
    _, in_single_steps, _ = watched(policy, tied, **CARRYING)
    assert_close(in_single_steps, whole, 0)
    assert all(drawn_by([policy], x)[0][x.mask].all() for x in whole)


def test_a_step_waits_for_the_groups_that_would_grow_too_stale(policy):
    longest = {}
    for bound in (1, 3):
        result, seen, _ = watched(policy, carry=3, sample_batch=4, max_staleness=bound)
        assert result.metrics["staleness_max"].tolist() == waits(seen, 3).max(-1).tolist()
        assert_close(result.metrics["staleness"], waits(seen, 3).mean(-1))
        longest[bound] = waits(seen, 3).max()
    assert longest[1] == 1 < longest[3] <= 3


def test_a_checkpoint_for_other_slots_has_its_carried_responses_read_again(
    policy, tmp_path, capsys
):
    run(policy, tied, out=tmp_path, steps=2, **CARRYING)
    options = CARRYING | {"out": tmp_path, "sample_batch": 2, "progress": True}
    result, seen, _ = watched(policy, tied, **options)
    assert "are read again" in capsys.readouterr().err
    assert result.metrics["staleness_max"][2] == 2
    assert all(drawn_by([policy], x)[0][x.mask].all() for x in seen)


def test_a_sweeps_lane_carries_over_as_its_own_run_does(policy):
    """The lanes need new prompts at different times, and different numbers of rounds."""

    def rare(completion_ids):
        return [float(ids[0] % 3 == 0) for ids in completion_ids]

    options = {"steps": 4, "prompts": 4, "group": 3, "lag": 1, "sampling_rounds": 3} | CARRYING
    task = tasks.TextTask(ROWS, [rare])
    runs = sweep("rloo", policy, task, grid={"lr": [3e-3]}, seeds=2, progress=False, **options)
    assert runs.metrics["sampling_rounds"][0].std("seed").any()
    alone = run(policy, rare, seed=1, **options)
    for name in ("reward", "length", "grad_norm", "staleness", "kl_sampler"):
        assert_close(runs.metrics[name][0, 1], alone.metrics[name], 1e-4)


@pytest.mark.parametrize("options", [{"lag": 2}, CARRYING, CARRYING | {"lag": 1}])
def test_a_failing_reward_loses_no_step_and_the_run_resumes_bit_for_bit(policy, tmp_path, options):
    whole, calls = run(policy, **options), itertools.count()

    def fragile(completion_ids):
        if next(calls) == 3 + options.get("lag", 0):
            raise OSError("gone")
        return low(completion_ids)

    with pytest.raises(InputError, match="gone"):
        run(policy, fragile, out=tmp_path, **options)
    assert saved_steps(tmp_path / "checkpoints") == [3]
    resumed = run(policy, fragile, out=tmp_path, **options)
    assert_close(*jax.device_get((resumed.policy.params, whole.policy.params)), 0)
    assert_close(untimed(resumed.metrics), untimed(whole.metrics), 0)


def test_a_run_that_is_stopped_within_a_round_saves_its_sampler_and_goes_on_bit_for_bit(
    policy, tmp_path, on_host
):
    whole, part, parts = run(policy, **CARRYING), _Decoding.part, itertools.count()

    def stopped(decoding, until, steps):
        if steps and next(parts) in (2, 3):  # twice within one round
            assert part(decoding, until, 2) == 2
            raise KeyboardInterrupt
        return part(decoding, until, steps and 1000)

    on_host(_Decoding, "part", stopped)
    for _ in range(2):
        with pytest.raises(KeyboardInterrupt):
            run(policy, out=tmp_path / "run", **CARRYING)
    assert saved_steps(tmp_path / "run/checkpoints") == [2]
    fork = {"fork": tmp_path / "run/checkpoints/2"}
    for resumed in (run(policy, **CARRYING, **x) for x in (fork, {"out": tmp_path / "run"})):
        assert_close(*jax.device_get((resumed.policy.params, whole.policy.params)), 0)
        assert_close(untimed(resumed.metrics), untimed(whole.metrics), 0)

    # Another seed has other prompts than those that the saved sampler had begun.
    _, seen, weights = watched(policy, seed=1, lr=0.0, **CARRYING, **fork)
    is_new = ~np.isin(seen[-1].prompts.ids, np.random.default_rng([0, 0]).permutation(24)[:15])
    assert is_new.any()
    assert (drawn_by(weights[-1:], seen[-1])[0] | ~seen[-1].mask)[is_new].all()


def test_a_prompt_is_carried_with_and_without_its_trace_and_as_the_curriculum_wants(
    model_folder, tmp_path, on_host
):
    tiny.save_tokenizer(
        shutil.copytree(model_folder, tmp_path / "m"), False, tiny.THINKING["qwen3"]
    )
    thinker = policies.language_model(tmp_path / "m", max_new_tokens=24).replace(
        stop_ids=(*range(25),)
    )
    task = tasks.TextTask(ROWS, [tied], chat=True)
    odd = methods.bvpo(offline=False, group=3, prompts=4, curriculum=lambda number: number % 2)
    seen, grade = [], StepRewards.grade
    on_host(StepRewards, "grade", lambda x, new, *a: seen.append(new.rollout) or grade(x, new, *a))
    result = train(odd, thinker, task, steps=4, **CARRYING, **QUIET)
    assert result.metrics["staleness_max"].max() > 1
    for rollout in seen:
        with_trace, without = rollout.prompts.ids.reshape(2, 4)
        assert (without == with_trace + len(ROWS)).all()
        assert (with_trace % 2 == 1).all()
        assert (rollout.finished | rollout.mask.all(-1)).all()
        assert drawn_by([thinker], rollout)[0][rollout.mask].all()


def test_settings_that_cannot_act_are_refused(policy):
    for message, options in {
        "lag must be a whole number from 0": {"lag": -1},
        "wait 2.25 steps on average": {"carry": 9, "max_staleness": 2},
        "max_staleness must be a whole number from 1": {"carry": 1, "max_staleness": 0},
        "carry must be a whole number from 0, not True": {"carry": True},
        "keep_cache must be true or false": {"carry": 1, "keep_cache": "yes"},
        "Remove keep_cache": {"carry": 1, "keep_cache": True, "lag": 1, "sampler_devices": 4},
        "importance_cap must be above 0": {"importance_cap": 0},
        "needs a text task and a lag": {"sampler_devices": 1},
        "leaves none to train on": {"sampler_devices": 8, "lag": 1},
    }.items():
        with pytest.raises(InputError, match=message):
            run(policy, **options)
    with pytest.raises(InputError, match="offline"):
        methods.dpo(lag=1)
    with pytest.raises(InputError, match="carry needs a text task"):
        train("grpo", tiny.table(), FirstToken(size=8), steps=1, carry=1)


def test_score_centring_reads_each_tokens_own_sampler_and_resumes_exactly(policy, tmp_path):
    options = {"carry": 3, "lag": 1, "sample_batch": 4, "score_centring": True, "keep_top": 3}
    options |= {"keep_cache": False}  # so that one step's weights explain each token
    whole, seen, weights = watched(policy, **options)
    logits_of, mixed = jax.jit(type(policy).token_logits), 0
    for rollout in seen:
        step = drawn_by(weights, rollout).argmax(0)
        each = np.array([jax.nn.log_softmax(logits_of(x, rollout)) for x in weights])
        logp = np.take_along_axis(each, step[None, ..., None], 0)[0][rollout.mask]
        assert_close(rollout.inputs["top_logp"][rollout.mask], -np.sort(-logp)[:, :3], 1e-4)
        mixed += ((step != step[..., :1]) & rollout.mask).sum()
    assert mixed > 3
    run(policy, out=tmp_path, **options, steps=2)
    resumed = run(policy, out=tmp_path, **options)
    assert_close(*jax.device_get((resumed.policy.params, whole.policy.params)), 0)
