"""Episodes: what reaches training, what rewards see, and what tools and environments may do."""

import asyncio
import dataclasses
import itertools
import json
import random
import runpy
import signal
import sqlite3
import threading
import time
from pathlib import Path

import jax
import numpy as np
import pytest
import talker
import tiny
import torch
import transformers
from tiny import ONE, assert_close, untimed

from jaxrl_llm import InputError, evaluate, methods, policies, rewards, sweep, tasks, train
from jaxrl_llm.cli import _parse, config, inputs, main
from jaxrl_llm.episodes import player
from jaxrl_llm.episodes.data import EpisodeData
from jaxrl_llm.episodes.episode import Episode
from jaxrl_llm.errors import Terminated
from jaxrl_llm.policies import generation
from jaxrl_llm.rewards.grading import Grader
from jaxrl_llm.rollout import lengths_of
from jaxrl_llm.rollouts import padding
from jaxrl_llm.rollouts.updating import Updater
from jaxrl_llm.storage.formats import read_lines, saved_steps
from jaxrl_llm.tasks.given import Given
from jaxrl_llm.text import tool_calls, turns
from jaxrl_llm.text.tokenizer import Tokenizer
from jaxrl_llm.text.tool_calls import Call, Malformed

EXAMPLES = Path(__file__).parents[2] / "examples"
ROWS = [{"prompt": f"Question {i}", "answer": "42"} for i in range(3)]
T, G = 320, 8
QUIET = {"mesh": ONE, "progress": False}


def add(a: int, b: int) -> int:
    """Add.

    Args:
        a: One.
        b: Two.
    """
    return a + b


def like_add(body):
    """Another tool under the name that the model calls."""

    def tool(a: int, b: int):
        return body()

    tool.__name__, tool.__doc__ = "add", add.__doc__
    return tool


class Sevens:
    """A game that, like GEM's, seeds and draws from Python's own generator."""

    def reset(self, seed=None):
        random.seed(seed)
        self.drawn = []
        return f"Game {random.randint(0, 99)}.", {"suffix": "Go."}

    def step(self, reply):
        self.drawn.append(random.randint(0, 9))
        return str(self.drawn[-1]), float("7" in reply), False, len(self.drawn) == 3, {}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return talker.save(tmp_path_factory.mktemp("talker"))


@pytest.fixture(scope="module")
def policy(folder):
    return policies.language_model(folder, max_new_tokens=T)


@pytest.fixture(scope="module")
def gamer(folder):
    return policies.language_model(folder, max_new_tokens=64, max_prompt_tokens=128)


def play(policy, turn_tokens=4, **options):
    task = tasks.TextTask(ROWS, max_turn_tokens=turn_tokens, **{"max_turns": 3} | options)
    data, ids = EpisodeData(task, task.rows, policy), np.arange(len(ROWS))
    request = generation.Request(ids, G, False, 10, len(ids), G)
    draw = generation.RequestDraw.of(policy, request, generation.Keyed.by(jax.random.key(0)), 0)
    engine, prompts = generation.engine_for(policy), data.prompts(ids)
    return data, player.respond(engine, "test", draw, data, prompts, lambda ids: ids + 5)


def each(batch):
    """Each episode with its ids, observations included, and their mask."""
    lengths = lengths_of(batch.rollout.mask)
    for at, episode in batch.episodes.items():
        own = (x[at][: lengths[at]] for x in (batch.rollout.tokens, batch.rollout.mask))
        yield episode, *own


@pytest.fixture(scope="module")
def added(policy):
    return play(policy, tools=[add])


def test_sampled_ids_that_would_merge_reach_training_as_they_were_sampled(gamer, on_host):
    seen, learn = [], Updater.learn
    on_host(Updater, "learn", lambda *x: seen.append(x[2].rollout) or learn(*x))
    task = tasks.from_environment(Sevens, problems=4, held_out=0, max_turn_tokens=4)
    run = train("rloo", gamer, task, steps=1, group=32, **QUIET)
    (a,), (b,), (merged,) = (gamer.tokenizer.ids(text) for text in ("a", "b", "ab"))
    tokens, mask = seen[0].tokens, seen[0].mask
    assert ((tokens[..., :-1] == a) & (tokens[..., 1:] == b) & mask[..., 1:]).sum() > 1
    assert not (mask & (tokens == merged)).any()
    assert run.metrics["kl_sampler"][0] < 1e-8
    assert (run.metrics["turns"], run.metrics["length"]) == (3, mask.sum(-1).mean())


def test_the_likeliest_tokens_of_an_episode_are_those_at_the_models_own_positions(gamer, on_host):
    seen, learn = [], Updater.learn
    on_host(Updater, "learn", lambda *x: seen.append(x[2].rollout) or learn(*x))
    task = tasks.from_environment(Sevens, problems=4, held_out=0, max_turn_tokens=4)
    run = train("rloo", gamer.replace(top_k=3), task, steps=1, truncated_softmax=True, **QUIET)
    rollout = padding.for_update(EpisodeData(task, task.rows, gamer), seen[0])
    mask, top_logp = rollout.mask, rollout.inputs["top_logp"]
    logp = np.asarray(jax.nn.log_softmax(jax.jit(type(gamer).token_logits)(gamer, rollout)))
    assert (~mask[..., :-1] & mask[..., 1:]).any()
    assert_close(top_logp[mask], -np.sort(-logp[mask])[:, :32], 1e-3)
    assert np.all(top_logp[~mask] < -1e29)
    assert run.metrics["skipped_updates"] == 0


def test_over_three_turns_of_qwen3_the_sampler_agrees_with_transformers(tmp_path):
    folder = talker.save(
        tmp_path, "qwen3", {talker.CALL: 2, "<think>x</think>": 1, "<|im_end|>": 1}
    )
    policy = policies.language_model(folder, max_new_tokens=T)
    _, batch = play(policy, tools=[add])
    rollout = batch.rollout
    assert_close(tiny.score(policy, rollout).logp * rollout.mask, rollout.logp, 1e-4)

    import torch

    model, checked = transformers.AutoModelForCausalLM.from_pretrained(folder), 0
    for (at, _), (episode, ids, mask) in zip(batch.episodes.items(), each(batch), strict=True):
        if len(episode.turn_lengths) == 3:
            prompt = rollout.prompts.tokens[at[0]][rollout.prompts.mask[at[0]]]
            logits = model(torch.tensor([[*prompt, *ids]])).logits[0, len(prompt) - 1 : -1]
            logp = logits[:, : policy.vocabulary].log_softmax(-1)[range(len(ids)), ids.tolist()]
            assert_close(logp.detach().numpy()[mask], rollout.logp[at][: len(ids)][mask], 1e-4)
            checked += "<think>" in episode.messages[0]["content"]
    assert checked  # the template would have dropped that trace


def test_for_qwen2_5_the_joined_ids_are_those_of_the_whole_conversation(policy, folder):
    task = tasks.TextTask(ROWS, tools=[add], max_turns=3)
    data = EpisodeData(task, ROWS, policy.replace(max_new_tokens=1000))
    episode, tokenizer = Episode(data, 0, 0), policy.tokenizer
    ids = data.tokens[0].tolist()
    for text in (f"Let me add.\n{talker.CALL}\n{talker.CALL}", talker.CALL, "It is 42."):
        reply = tokenizer.ids(f"{text}<|im_end|>")
        episode.hear(reply, stopped=True)
        ids += reply + episode.observe(episode.answer())
    roles = [x["role"] for x in episode.messages]
    assert roles == ["assistant", "tool", "tool", "assistant", "tool", "assistant"]
    assert episode.messages[1] == {"role": "tool", "name": "add", "content": "42"}
    whole = transformers.AutoTokenizer.from_pretrained(folder).apply_chat_template(
        [*episode.prompt, *episode.messages], tools=[add], return_dict=False
    )
    assert [*ids, *tokenizer.ids("\n")] == whole


def test_the_trained_tokens_decode_to_exactly_the_models_replies(added, policy):
    decode, cut = policy.tokenizer.endings.whole_text, 0
    for episode, ids, mask in each(added[1]):
        runs = itertools.groupby(zip(ids.tolist(), mask, strict=True), key=lambda x: x[1])
        runs = [(trained, [id for id, _ in run]) for trained, run in runs]
        replies = [x for x in episode.messages if x["role"] == "assistant"]
        for (_, own), message in zip(runs[::2], replies, strict=True):
            assert decode(own).replace(talker.CALL, "") == message["content"]
            assert decode(own).count(talker.CALL) == len(message.get("tool_calls", ()))
        for (_, own), (trained, observation) in zip(runs[::2], runs[1::2], strict=False):
            assert not trained
            assert "<tool_response>" in decode(observation)
            assert [own[-1], observation[0]].count(259) == 1  # closed once, even if it was cut
            cut += own[-1] != 259
    assert cut
    assert added[1].metrics["episode/cut_turns"] > 0


def test_a_gold_in_a_tools_result_scores_0_and_results_are_no_part_of_the_length(added):
    data, batch = added
    episodes = batch.episodes_of(())
    given = player.completions(data, batch.rollout, episodes, False)
    scores = Grader([rewards.math]).grade(given).scores
    assert any(x["content"] == "42" for episode in episodes for x in episode.messages)
    assert any(x.counts["episode/out_of_turns"] for x in episodes)
    assert not scores.any()
    assert [len(x.ids) for x in given] == [sum(x.turn_lengths) for x in episodes]
    assert max(len(x.ids) for x in given) <= 12 < lengths_of(batch.rollout.mask).max()


def test_an_endless_policy_and_a_huge_result_stay_within_the_budget(policy):
    _, batch = play(policy, tools=[like_add(lambda: "x" * 100_000)])
    called = [x for x in batch.episodes_of(()) if "tool_calls" in x.messages[0]]
    assert called
    assert not any(x.finished or len(x.messages) > 1 for x in called)

    class Endless(Sevens):
        def step(self, reply):
            return "On", 0, False, False, {}

    _, batch = play(policy, environment=Endless, max_turns=None)
    assert not batch.rollout.finished.any()
    assert lengths_of(batch.rollout.mask).min() > T - 30
    assert all(
        x.length <= T and x.messages[-1]["role"] == "assistant" for x in batch.episodes_of(())
    )


@pytest.mark.parametrize("name", ["qwen2_5", "qwen3", "llama3_1", "llama3_2"])
def test_calls_are_read_in_the_templates_form_and_no_malformed_one_raises(name, tmp_path):
    tiny.save_tokenizer(tmp_path, template=talker.template(name))
    tokenizer = Tokenizer(tmp_path)
    form, call = tool_calls.form_of(tokenizer), Call("add", {"a": [1, "</x>"], "b": {"c": None}})
    written = tokenizer.with_tool_calls("", [call.as_message_part])
    assert tool_calls.read(form, written) == ("", [call])
    assert tool_calls.read(form, f"<think>{written}</think>No.").calls == []
    assert tool_calls.read(form, f"<think>{written}").calls == []
    assert tool_calls.read(form, '{"answer": 4}') == ('{"answer": 4}', [])
    mark = "<tool_call>" if "qwen" in name else "<|python_tag|>"
    faults = ["{}", "[1]", '{"name": "add", "argu', '{"name": 1}', "[" * 10**5, ""]
    for text in [*faults, '{"name": "add", "arguments": [1]}']:
        said, (found,) = tool_calls.read(form, mark + text)
        assert (said, type(found)) == (mark + text, Malformed)
    result = [{"role": "tool", "name": "add", "content": "(result)"}]
    joining = tokenizer.endings.whole_text(turns.between(tokenizer, [259], result))
    assert "(result)" in joining
    assert "assistant" in joining.rpartition("(result)")[2]


def test_qwen3_5s_calls_get_the_types_that_the_tool_asks_for(tmp_path):
    def note(text: str, numbers: list[int], urgent: bool):
        """Take a note.

        Args:
            text: One.
            numbers: Two.
            urgent: Three.
        """

    tiny.save_tokenizer(tmp_path, template=talker.template("qwen3_5_think"))
    tokenizer = Tokenizer(tmp_path)
    form = tool_calls.form_of(tokenizer, tasks.TextTask(ROWS, tools=[note]).tool_schemas)
    texts = ["42", "\n a <b>\n"]
    calls = [Call("note", {"text": x, "numbers": [1, 2], "urgent": True}) for x in texts]
    written = tokenizer.with_tool_calls("So.", [x.as_message_part for x in calls])
    assert tool_calls.read(form, written) == ("So.", calls)
    for text in ["{}", "<function=note>", "<function=note><parameter=text>cut</function>"]:
        assert isinstance(tool_calls.read(form, f"<tool_call>{text}").calls[0], Malformed)


def test_qwen3_5_plays_with_tools_as_transformers_scores_it(tmp_path):
    call = "<tool_call>\n<function=add>\n<parameter=a>\n40\n</parameter>\n<parameter=b>\n2\n"
    phrases = {f"{call}</parameter>\n</function>\n</tool_call>": 3, "</think>": 3, "<|im_end|>": 2}
    talker.save(tmp_path, "qwen3_5_think", phrases, "qwen3_5_text", **tiny.DELTA)
    policy = policies.language_model(tmp_path, max_new_tokens=T, max_prompt_tokens=1400)
    _, batch = play(policy, tools=[add])
    theirs, results = transformers.AutoModelForCausalLM.from_pretrained(tmp_path), 0
    for at, episode in batch.episodes.items():
        if "</think>" not in episode.messages[0]["content"]:  # the prompt opened a trace
            assert len(episode.messages) == 1
        elif {"role": "tool", "name": "add", "content": "42"} in episode.messages and results < 2:
            prompts, results = batch.rollout.prompts, results + 1
            prompt, own = prompts.tokens[at[0]][prompts.mask[at[0]]], batch.rollout.tokens[at]
            logits = theirs(torch.tensor([[*prompt, *own]])).logits[0, len(prompt) - 1 : -1]
            logp = logits[:, : policy.vocabulary].log_softmax(-1)[range(T), own.tolist()]
            assert_close(
                batch.rollout.logp[at], logp.detach().numpy() * batch.rollout.mask[at], 1e-4
            )
    assert results == 2


def test_mistrals_calls_are_a_list_and_each_result_has_an_id(tmp_path):
    template = (
        "{% for m in messages %}{% if m.tool_calls %}[TOOL_CALLS] [{% for x in m.tool_calls %}"
        "{{ dict(x.function, id=x.id) | tojson }}{{ ']' if loop.last else ', ' }}{% endfor %}"
        "{% elif m.role == 'tool' %}[RESULT {{ m.tool_call_id[8] }}]{% else %} {{ m.content }}"
        "{% endif %}<|im_end|>{% endfor %}"
    )
    tiny.save_tokenizer(tmp_path, template=template)
    tokenizer = Tokenizer(tmp_path)
    form, calls = (
        tool_calls.form_of(tokenizer),
        [Call("add", {"a": 1}, f"abcdefgh{i}") for i in "12"],
    )
    written = tokenizer.with_tool_calls("", [x.as_message_part for x in calls])
    assert tool_calls.read(form, written) == ("", calls)
    for text in ["[]", "[1]", '[{"name": "a', ""]:
        assert isinstance(tool_calls.read(form, f"[TOOL_CALLS]{text}").calls[0], Malformed)
    results = [{"role": "tool", "content": "", **x} for x in ({"tool_call_id": "abcdefgh1"}, {})]
    assert tokenizer.decode(turns.between(tokenizer, [259], results)) == "[RESULT 1][RESULT 0]"


def test_failed_calls_become_observations_and_are_counted(policy):
    _, batch = play(policy, tools=[like_add(lambda: 1 / 0)])
    results = [
        x["content"] for e in batch.episodes_of(()) for x in e.messages if x["role"] == "tool"
    ]
    assert {*results} == {
        "{'error': 'division by zero'}",
        """{'error': 'A call must be {"name": TEXT, "arguments": OBJECT}.'}""",
    }
    calls = sum(len(x.get("tool_calls", ())) for e in batch.episodes_of(()) for x in e.messages)
    count = {name: round(x * len(ROWS) * G) for name, x in batch.metrics.items()}
    assert count["episode/tool_errors"] == calls
    assert count["episode/malformed_calls"] == count["episode/tool_calls"] - calls > 0


def results_of(batch):
    return {
        x["content"] for e in batch.episodes_of(()) for x in e.messages if x.get("name") == "add"
    }


def test_a_tool_that_never_works_gets_a_warning_without_its_secret(policy, added):
    def search():
        raise OSError("403 for https://a.test/?key=hunter22")

    data, batch = play(policy, tools=[like_add(search)])
    assert results_of(batch) == {"{'error': '403 for https://a.test/?key=***'}"}
    (warning,) = data.resources.warnings.values()
    assert "Every call of the tool add failed" in warning
    assert "?key=***" in warning
    calls = itertools.count()
    assert not play(policy, tools=[like_add(lambda: 1 / next(calls))])[0].resources.warnings


def test_rewards_get_a_tools_list_and_the_model_reads_its_text(policy):
    data, batch = play(policy, tools=[like_add(lambda: [("a", 1)])])
    assert results_of(batch) == {"[('a', 1)]"}
    given = [x.reply for x in player.completions(data, batch.rollout, batch.episodes_of(()), False)]
    assert all(x["content"] == [("a", 1)] for own in given for x in own if x.get("name") == "add")
    assert results_of(play(policy, tools=[like_add(lambda: "a\udc80")])[1]) == {"a\ufffd"}


@pytest.mark.parametrize("with_signal", [False, True])
def test_a_database_and_a_signal_work_as_on_the_main_thread(policy, added, with_signal):
    made = []

    class Base:
        def reset(self):
            self.db, self.threads = sqlite3.connect(":memory:"), {threading.current_thread()}
            made.append(self)

        def add(self, a: int, b: int) -> int:
            try:
                if with_signal:
                    signal.signal(signal.SIGALRM, signal.getsignal(signal.SIGALRM))
                return self.db.execute("select ? + ?", (a, b)).fetchone()[0]
            except ValueError as error:
                return f"Failed: {error}"

        add.__doc__ = globals()["add"].__doc__

        def close(self):
            self.db.close()
            self.db = None

    data, batch = play(policy, environment=Base, rewards=[rewards.math])
    assert_close(batch.rollout, added[1].rollout, 0)
    used = {x for e in batch.episodes_of(()) for x in e.environment.instance.threads}
    assert len(used) == (1 if with_signal else len(ROWS) * G)
    data.resources.close()
    assert not any(x.db for x in made)


def test_a_sleeping_tool_times_out_while_the_other_episodes_finish(policy, on_host):
    calls, closed, released = itertools.count(), [], threading.Event()
    on_host(Episode, "close", lambda self: closed.append(self))
    sleepy = like_add(lambda: released.wait() if next(calls) == 0 else 42)
    play(policy, tools=[sleepy], tool_seconds=4)
    released.set()
    assert [x.counts["episode/tool_timeouts"] for x in closed] == [0] * (len(ROWS) * G - 1) + [1]


def test_the_speed_of_tools_and_of_sampling_changes_no_bit(policy, added, monkeypatch):
    async def add(a: int, b: int) -> int:
        await asyncio.sleep(random.SystemRandom().uniform(0, 0.05))
        return a + b

    add.__doc__ = globals()["add"].__doc__
    monkeypatch.setattr("jaxrl_llm.sampling.engine._MOST_TURN_STEPS", 3)
    _, slow_tools = play(policy, tools=[add])
    assert_close(slow_tools.rollout, added[1].rollout, 0)

    call, first = generation.PolicyCompiler.__call__, itertools.count()

    def slowly(*args, **options):  # some parts take longer than a tool may
        time.sleep(1.2 * (next(first) in (4, 6)))
        return call(*args, **options)

    monkeypatch.setattr(generation.PolicyCompiler, "__call__", slowly)
    _, slow_sampler = play(policy, tools=[add], tool_seconds=1)
    assert_close(slow_sampler.rollout, added[1].rollout, 0)


def test_a_group_has_one_seed_and_episodes_do_not_disturb_each_others_draws(policy):
    before = random.getstate()
    _, batch = play(policy, environment=Sevens)
    assert random.getstate() == before
    for (row, _), episode in batch.episodes.items():
        alone = random.Random(row + 5)
        assert episode.prompt[0]["content"] == f"Question {row}Game {alone.randint(0, 99)}.\nGo."
        assert episode.environment.instance.drawn == [alone.randint(0, 9) for _ in range(3)]


def test_an_environment_in_trls_form_with_openings_that_differ(policy):
    numbers = itertools.count()

    class Counter:
        def reset(self, answer, **row):
            self.total, self.goal = 0, int(answer)
            return f" No. {next(numbers)}"

        def add(self, a: int, b: int) -> int:
            self.total += a + b
            return self.total

        add.__doc__ = globals()["add"].__doc__

        def get_reward(self):
            return float(self.total == self.goal)

    def totals(environments, completions):
        return [x.total for x in environments]

    data, batch = play(policy, environment=Counter, rewards=[totals])
    assert data.task.reward_names == ("totals", "Counter")
    assert [x["function"]["name"] for x in data.task.tool_schemas] == ["add"]
    given = player.completions(data, batch.rollout, batch.episodes_of(()), False)
    calls = [sum(len(x.get("tool_calls", ())) for x in own.reply) for own in given]
    scores = Grader(data.task.rewards).grade(given).scores
    assert scores.tolist() == [[42 * n, n == 1] for n in calls]
    prompts = batch.rollout.prompts
    for (row, _), (episode, ids, mask) in zip(batch.episodes, each(batch), strict=True):
        read = [*prompts.tokens[row][prompts.mask[row]], *ids[: mask.argmax()]]
        assert read == policy.tokenizer.encode(episode.prompt, options={"tools": [add]})
    rollout = batch.rollout
    assert_close(tiny.score(policy, rollout).logp * rollout.mask, rollout.logp, 1e-4)


def test_a_critic_gets_each_turns_reward_on_its_last_token(gamer, on_host):
    seen, learn = [], Updater.learn
    on_host(Updater, "learn", lambda *x: seen.append(x[2].rollout) or learn(*x))
    rows = [{"prompt": "Q", "answer": "7"}]
    task = tasks.TextTask(rows, [], environment=Sevens, max_turn_tokens=4)
    run = train("bpco", gamer, task, steps=1, prompts=8, privileged=True, reward_max=3, **QUIET)
    (seven,), rollout = gamer.tokenizer.ids("7"), seen[0]
    for tokens, mask, earned in zip(
        *(x[:, 0] for x in (*rollout[1:3], rollout.token_rewards)), strict=True
    ):
        starts, ends = np.flatnonzero(np.diff(np.int8(mask), prepend=0, append=0)).reshape(-1, 2).T
        assert earned[ends - 1].tolist() == [
            seven in tokens[slice(*x)] for x in zip(starts, ends, strict=True)
        ]
        assert earned.sum() == earned[ends - 1].sum()
    assert run.metrics["reward"] == rollout.token_rewards.sum() / 8 > 0
    assert len({x.tobytes() for x in rollout.prompts.tokens}) > 4  # one row, and many seeds


def test_bvpo_ranks_episodes_by_the_sum_of_their_turns_rewards(tmp_path):
    talker.save(tmp_path, "qwen3", {"<think>": 1, "</think>": 2, "7": 2, "<|im_end|>": 2})
    thinker = policies.language_model(tmp_path, max_new_tokens=128, max_prompt_tokens=64)

    def sevens(completions):
        return [sum("7" in x["content"] for x in messages[::2]) for messages in completions]

    task = tasks.TextTask(ROWS, [], environment=Sevens, max_turn_tokens=6, monitors=[sevens])
    metrics = train("bvpo", thinker, task, steps=1, prompts=2, group=4, **QUIET).metrics
    # The monitor does not see the last turn's trace, and the game does.
    assert metrics["data_reward"] >= metrics["monitor/sevens"] > 0
    assert metrics["grad_norm"] > 0


def test_a_game_is_learnt_and_survives_a_failing_environment_bit_for_bit(folder, tmp_path):
    resets, fails_at = itertools.count(), None

    class Fragile(Sevens):
        def reset(self, seed=None):
            self.fails = next(resets) == fails_at
            return super().reset(seed)

        def step(self, reply):
            if self.fails:
                raise KeyError("lost")
            return super().step(reply)

    policy = policies.language_model(folder, max_new_tokens=64, lora_rank=4)
    task = tasks.from_environment(Fragile, problems=8, held_out=4, max_turn_tokens=4)
    options = {"steps": 12, "lr": 0.03, "lag": 1, "mesh": {"fsdp": 2}, "progress": False}
    whole = train("dcpo", policy, task, **options)
    assert whole.metrics["reward"][-3:].mean() > whole.metrics["reward"][:3].mean() + 0.5
    fails_at = next(resets) + 4 * 32 + 20
    with pytest.raises(
        InputError, match=r"Fragile raised KeyError: 'lost' \(.*\) on row \d \(seed"
    ):
        train("dcpo", policy, task, out=tmp_path, **options)
    assert saved_steps(tmp_path / "checkpoints") == [len(read_lines(tmp_path / "metrics.jsonl"))]
    assert saved_steps(tmp_path / "checkpoints") == [3]
    resumed = train("dcpo", policy, task, out=tmp_path, **options)
    assert_close((resumed.policy.params, resumed.state), (whole.policy.params, whole.state), 0)
    assert_close(untimed(resumed.metrics), untimed(whole.metrics), 0)


@pytest.mark.parametrize("hangs", [None, "reset", "step"])
def test_environments_are_closed_after_grading_and_when_sigterm_ends_a_hang(gamer, hangs):
    opened, released, gave_up = set(), threading.Event(), threading.Event()
    hanging = itertools.count()

    class Session(Sevens):
        def reset(self, seed=None):
            opened.add(self)
            self._hang("reset")
            return super().reset(seed)

        def step(self, reply):
            self._hang("step")
            return super().step(reply)

        def _hang(self, method):
            if method == hangs and len(opened) > 2:
                if next(hanging) == 0:
                    time.sleep(0.1)  # so that the main thread is waiting when this one is signalled
                    signal.pthread_kill(threading.get_ident(), signal.SIGTERM)
                if not released.wait(60):
                    gave_up.set()

        def close(self):
            opened.remove(self)

    def is_open(environments):
        return [float(x in opened) for x in environments]

    options = {"problems": 4, "held_out": 4 * (not hangs), "max_turn_tokens": 4}
    task = tasks.from_environment(Session, monitors=[is_open], **options)
    if hangs:
        with pytest.raises(Terminated):
            train("rloo", gamer, task, steps=1, group=32, **QUIET)
    else:
        run = train("rloo", gamer, task, steps=1, group=32, **QUIET)
        assert run.metrics["monitor/is_open"] == 1
    released.set()
    assert not opened
    assert not gave_up.is_set()


def test_a_run_and_an_evaluation_warn_of_a_broken_tool_and_replay_for_a_reward(policy, capsys):
    class Base:
        def reset(self):
            self.db = sqlite3.connect(":memory:")

        def close(self):
            self.db.close()

    def stock(**given):
        return [x.db.execute("select 3").fetchone()[0] for x in given["environments"]]

    options = {"tools": [like_add(lambda: 1 / 0)], "max_turns": 2, "max_turn_tokens": 4}
    task = tasks.TextTask(ROWS, [stock], environment=Base, **options)
    run = train("rloo", policy, task, steps=2, prompts=2, group=4, lag=1, **QUIET)
    assert run.metrics["reward"].tolist() == [3, 3]
    assert capsys.readouterr().err.count("Every call of the tool add failed") == 1
    result = evaluate(policy, task, samples=4, progress=False)
    assert {x["reward"] for x in result.rows} == {3}
    assert any("Every call of the tool add failed" in x for x in result.notes)


def test_a_sweeps_lane_plays_as_its_own_run_does(gamer):
    task = tasks.from_environment(Sevens, problems=8, held_out=4, max_turn_tokens=4)
    options = {"steps": 2, "prompts": 2, "group": 4, "sampling_rounds": 2, "progress": False}
    runs = sweep("rloo", gamer, task, grid={"lr": [1e-3]}, seeds=2, **options)
    run = train("rloo", gamer, task, lr=1e-3, seed=1, mesh=ONE, **options)
    for name in ("reward", "turns", "length", "grad_norm"):
        assert_close(runs.metrics[name][0, 1], run.metrics[name], 1e-4)
    assert_close(runs.metrics["held_out"][0, 1], run.held_out[-1]["reward"])
    start = runs.metrics["held_out/reward"].values[0, :, 0]
    assert_close(start, np.full(2, run.held_out[0]["reward"]))


def test_the_commands_train_evaluate_and_show_each_turn_as_text(
    folder, tmp_path, monkeypatch, capsys
):
    monkeypatch.chdir(tmp_path)
    Path("my.py").write_text(
        "class Page:\n"
        "    def reset(self, seed): return f'Game {seed % 2}', {}\n"
        "    def step(self, reply): return '<script>', float('7' in reply), False, False, {}\n"
    )
    flags = "--max-turns 2 --max-turn-tokens 4 --max-new-tokens 64 --held-out 4 --mesh data=1"
    assert main(f"train --model {folder} --env my.py:Page {flags} --steps 1 --out run".split()) == 0
    assert " -> '<script>' -> " in capsys.readouterr().err
    page = Path("run/report.html").read_text()
    assert "<script>" not in page
    assert '<bdi>user</bdi></div>  <div class="text prompt">&lt;script&gt;' in page
    monkeypatch.syspath_prepend(tmp_path)  # as if it were installed
    assert main(["eval", "--model", "run", "--env", "my:Pages"]) == 2
    line = "eval --model run --env my:Page --limit 4 --samples 2 --mesh data=2 --out eval"
    assert main(line.split()) == 0
    rows, held_out = read_lines(Path("eval/greedy.jsonl")), read_lines(Path("run/held_out.jsonl"))
    assert {x["problem_id"]: x["reward"] for x in rows} == held_out[-1]["by_problem"]["greedy"]
    assert len(rows) == 4
    for row in read_lines(Path("eval/graded.jsonl")):
        assert [x["role"] for x in row["messages"]] == ["assistant", "user", "assistant"]
        assert row["reward"] == sum("7" in x["content"] for x in row["messages"])


@pytest.mark.parametrize(("flag", "name"), [("--env", "Sevens"), ("--tools", "add")])
def test_a_python_runs_config_keeps_its_episodes(flag, name, tmp_path):
    limits = {"max_turns": 2, "max_turn_tokens": 4}
    if flag == "--env":
        task = tasks.from_environment(Sevens, **limits)
    else:
        task = dataclasses.replace(tasks.arithmetic(), tools=[add], **limits)
    settings = {"kind": "run", "method": "grpo", **task.describe()}
    (tmp_path / "config.json").write_text(json.dumps({"format_version": 1, "settings": settings}))

    def flags(*more):
        words = ["train", "--config", str(tmp_path), *more]
        return config.amended(_parse(words), words)

    with pytest.raises(InputError, match=f"{name} is. Add {flag}"):
        flags()
    again = inputs.task(flags(flag, f"test_episodes:{name}"), [methods.grpo()])
    assert again.describe() == task.describe()


def test_sft_trains_on_every_reply_that_is_not_marked(policy, folder):
    call = {"type": "function", "function": {"name": "add", "arguments": {"a": 1, "b": 2}}}
    prompt = [
        {"role": "user", "content": "One"},
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "content": "3"},
        {"role": "assistant", "content": "Wrong", "loss": False},
        {"role": "user", "content": "Two"},
    ]
    rows = [{"prompt": prompt, "completion": "Right"}]
    task = tasks.TextTask(rows, all_turns=True)
    rollout = Given(task, rows, policy, paired=False).rollout(np.array([0]))
    tokens, mask = rollout.tokens[0, 0], rollout.mask[0, 0]
    theirs = transformers.AutoTokenizer.from_pretrained(folder)
    whole = theirs.apply_chat_template(
        [*prompt, {"role": "assistant", "content": "Right"}], tokenize=False
    )
    ours = [*rollout.prompts.tokens[rollout.prompts.mask], *tokens[: lengths_of(mask)]]
    assert ours == theirs.encode(whole.removesuffix("\n"))
    written = talker.CALL.replace("40", "1")
    assert theirs.decode(tokens[mask]) == f"{written}<|im_end|>Right<|im_end|>"
    run = train("sft", policy, task, steps=1, prompts=1, **QUIET)
    assert run.metrics["length"] == mask.sum()
    assert_close(run.metrics["loss"], -tiny.score(policy, rollout).logp[rollout.mask].mean(), 1e-4)


def test_a_task_notes_a_column_that_reset_gets_rewritten(save):
    class Target(Sevens):
        def reset(self, answer):
            return f"Reach {answer!r}.", {}

    path = save([{"prompt": "Q", "answer": 7}])
    task = tasks.from_file(path, [], environment=Target)
    assert any("reset will get a rewritten 'answer': 7 becomes '7'" in x for x in task.notes)
    raw = tasks.from_file(path, [], environment=Target, raw_columns=True)
    assert raw._trial.prompt[0]["content"] == "QReach 7."


def test_the_examples_do_what_they_say():
    calculate = runpy.run_path(str(EXAMPLES / "calculator.py"))["calculate"]
    (schema,) = tasks.TextTask(ROWS, tools=[calculate]).tool_schemas
    assert "divide" in schema["function"]["parameters"]["properties"]["operation"]["enum"]
    assert calculate("multiply", 0.1, "3") == "0.3"
    with pytest.raises(ValueError, match="could not convert"):
        calculate("add", "__import__('os')", 1)
    found = runpy.run_path(str(EXAMPLES / "guess_the_word.py"))
    for seed in range(20):
        game = found["GuessTheWord"]()
        opening, hint = game.reset(seed)[0], game.step("?")[0]
        (kind,) = (kind for kind in found["WORDS"] if kind in hint)
        (word,) = (x for x in found["WORDS"][kind] if f" {x}," in opening or f" {x}." in opening)
        assert game.step(word.title())[1:3] == (1, True)


def test_what_cannot_be_played_is_refused_with_the_reason(model_folder, policy):
    plain = policies.language_model(model_folder)
    with pytest.raises(InputError, match="ignores tools"):
        evaluate(plain, tasks.TextTask(ROWS, tools=[add]))

    class Mute:
        def reset(self):
            pass

    class Gym(Sevens):
        def step(self, reply):
            return "", 0, True, {}

    for message, options in {
        "needs type hints": {"tools": [lambda x: x]},
        "Two tools are named add": {"tools": [add, add]},
        "must be a class": {"environment": Sevens()},
        "has no method reset": {"environment": dict},
        "need tools": {"max_turns": 2},
        "tool_seconds must be above 0": {"tools": [add], "tool_seconds": 0},
    }.items():
        with pytest.raises(InputError, match=message):
            tasks.TextTask(ROWS, **options)
    with pytest.raises(InputError, match="Mute returns no text from reset"):
        tasks.from_environment(Mute)
    with pytest.raises(InputError, match=r"must return \(text, reward, terminated"):
        play(policy, environment=Gym)
    task = tasks.TextTask(ROWS, tools=[add])
    with pytest.raises(InputError, match="carry cannot keep an unfinished episode"):
        train("grpo", policy, task, steps=1, carry=1)
    with pytest.raises(InputError, match="all_turns is for sft"):
        train("grpo", policy, dataclasses.replace(task, all_turns=True), steps=1)


def test_each_turn_follows_and_is_read_by_its_own_header(policy, tmp_path):
    template = (  # the last switch in any message holds
        "{% set ns = namespace(on=true) %}{% for m in messages %}"
        "{% if 'think' in m.content %}{% set ns.on = '/no_think' not in m.content %}{% endif %}"
        "<|im_start|>{{ m.role }}:{{ m.content }}<|im_end|>{% endfor %}"
        "{% if add_generation_prompt %}<|im_start|>assistant:<think>"
        "{{ '' if ns.on else '</think>' }}{% endif %}"
    )
    tiny.save_tokenizer(tmp_path, template=template)
    tokenizer = Tokenizer(tmp_path)
    task = tasks.TextTask(ROWS, environment=Sevens, system="/no_think")
    episode = Episode(EpisodeData(task, ROWS, policy.replace(tokenizer=tokenizer)), 0, 0)
    headers, answers = [], []
    for news in ("On.", "/think", "On.", "On."):
        episode.hear(tokenizer.ids("7<|im_end|>"), stopped=True)
        answers.append(episode.last_answer)
        ids = episode.observe([{"role": "user", "content": news}])
        headers.append(tokenizer.decode(ids).partition("assistant:")[2])
    assert headers == ["<think></think>", "<think>", "<think>", "<think>"]
    assert answers == ["7", "7", "", ""]  # a trace that is never closed leaves no answer
