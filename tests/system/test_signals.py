"""Signals and child processes, while a reward runs or between a sweep's programs."""

import json
import os
import signal
import subprocess
import sys
import time

import numpy as np
import pytest
import tiny
from tiny import ONE, FirstToken, assert_close

from jaxrl_llm import Runs, policies, sweep, tasks, train
from jaxrl_llm.errors import Terminated
from jaxrl_llm.sampling import engine
from jaxrl_llm.storage.formats import saved_steps
from jaxrl_llm.sweeps.training import Sweeper

REWARD = """
import multiprocessing
import time

def work(queue):
    queue.put(0.25)

def with_a_time_limit(completions):
    forked = multiprocessing.get_context("fork").Process(target=time.sleep, args=(1000,))
    forked.start()
    forked.terminate()
    forked.join()
    spawning = multiprocessing.get_context("spawn")
    queue = spawning.Queue()
    spawning.Process(target=work, args=(queue,)).start()
    return [queue.get(timeout=100) - forked.exitcode] * len(completions)
"""


def test_a_reward_can_terminate_a_forked_child_and_spawn_its_own_function(model_folder, tmp_path):
    (tmp_path / "my reward.py").write_text(REWARD)
    (tmp_path / "rows.jsonl").write_text('{"prompt": "A"}\n')
    words = f"train --model {model_folder} --data rows.jsonl --max-new-tokens 2 --steps 1 --out run"
    words = [*words.split(), "--mesh", "data=1", "--reward", "my reward.py:with_a_time_limit"]
    subprocess.run(
        [sys.executable, "-m", "jaxrl_llm", *words], cwd=tmp_path, check=True, timeout=300
    )
    assert (
        json.loads((tmp_path / "run/metrics.jsonl").read_text())["reward"] == 0.25 + signal.SIGTERM
    )


def test_sigterm_ends_a_reward_that_hangs_and_saves_the_last_step(model_folder, tmp_path):
    woke = []

    def hangs(completions, trainer_state):
        if trainer_state.global_step == 1:
            os.kill(os.getpid(), signal.SIGTERM)
            time.sleep(20)
            woke.append(True)
        return list(range(len(completions)))

    policy = policies.language_model(model_folder, max_new_tokens=2)
    task, options = tasks.TextTask([{"prompt": "A"}], [hangs]), {"mesh": ONE, "progress": False}
    with pytest.raises(Terminated):
        train("rloo", policy, task, steps=3, prompts=1, group=2, out=tmp_path, **options)
    assert (woke, (tmp_path / "checkpoints/1").is_dir()) == ([], True)


def test_sigterm_ends_a_long_rollout_and_its_parts_change_no_token(model_folder, tmp_path, on_host):
    policy = policies.language_model(model_folder, max_new_tokens=100).replace(stop_ids=())
    task = tasks.TextTask(
        [{"prompt": "A"}], [lambda completion_ids: list(map(sum, completion_ids))]
    )
    options = {"steps": 2, "prompts": 1, "group": 2, "mesh": ONE, "progress": False}
    whole, part, taken = train("rloo", policy, task, **options), engine._Decoding.part, []

    def signalled(*args):
        steps = part(*args)
        taken.append(steps)
        if steps and sum(taken) == 110:
            os.kill(os.getpid(), signal.SIGTERM)
        return steps

    on_host(engine._Decoding, "part", signalled)
    on_host(engine._Pace, "measured", lambda *_: engine._Pace(0.0, 1))
    with pytest.raises(Terminated):
        train("rloo", policy, task, out=tmp_path, **options)
    assert (sum(taken), saved_steps(tmp_path / "checkpoints")) == (110, [1])
    resumed = train("rloo", policy, task, out=tmp_path, **options)
    assert np.all(whole.metrics["grad_norm"] > 0)
    assert_close(resumed.metrics["reward"], whole.metrics["reward"], 0)
    assert_close(resumed.policy.params, whole.policy.params, 0)


def test_a_signal_between_two_programs_stops_the_sweep(tmp_path, on_host):
    train_lanes = Sweeper._train

    def then_signalled(*args):
        result = train_lanes(*args)
        os.kill(os.getpid(), signal.SIGTERM)
        return result

    on_host(Sweeper, "_train", then_signalled)
    with pytest.raises(Terminated):
        sweep(["rloo", "grpo"], tiny.table(), FirstToken(size=8), steps=1, out=tmp_path)
    assert Runs.load(tmp_path).table()["reward"].notna().tolist() == [True, False]
