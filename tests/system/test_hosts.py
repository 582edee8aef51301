"""Several hosts: meeting, losing one, and sharing an evaluation or a sweep."""

import concurrent.futures
import gc
import re
import socket
import time
from pathlib import Path

import jax
import machines
import numpy as np
import pytest
from safetensors.numpy import load_file
from tiny import assert_close

from jaxrl_llm import InputError, Runs, join_hosts, tasks, train
from jaxrl_llm.cli import main
from jaxrl_llm.errors import HostLost
from jaxrl_llm.hosts import joining, launchers, roll_call
from jaxrl_llm.hosts.launchers import Cluster
from jaxrl_llm.storage.formats import read_lines

NAMES = ("node0", "node1", "node2")
GAME = """
class Game:
    def reset(self, seed):
        return f"Game {seed % 10}", {}

    def step(self, reply):
        return "On", sum(reply.encode()) % 7 / 7, False, False, {}
"""
REWARD = """
def low(completion_ids):
    with open("graded.txt", "a") as file:
        print(len(completion_ids), file=file)
    return [sum(ids) % 7 / 6 for ids in completion_ids]
"""
# The second call has no response for the second host to grade, and the groups do not divide evenly.
METHOD = """
import jax.numpy as jnp
from jaxrl_llm import Method, Variable, advantages, join, losses

def own():
    def collect(engine, prompts, last):
        first = engine.sample(prompts, 2)
        more = engine.sample(prompts, 1, prefixes=first.prefixes(1), where=jnp.arange(4) < 2)
        old = engine.given(engine.prompts(prompts.ids[:1]), last[None])
        return join(join(first, more).take(jnp.arange(4)[::-1], axis=0), old, axis=0)

    last = Variable(jnp.full((2, 4), 7), lambda last, rollout: rollout.responses[0, :2])
    return Method(advantages.grpo, losses.clipped(), collect=collect, variables={"last": last})
"""


@pytest.fixture
def join(monkeypatch):
    """Starts one host of three in a thread, as far as the roll call."""
    address, pool = machines.free_address(), concurrent.futures.ThreadPoolExecutor(3)
    monkeypatch.setenv("JAX_COORDINATOR_BIND_ADDRESS", address)
    monkeypatch.setattr(roll_call, "FIRST_REMINDER_SECONDS", 0.0)
    monkeypatch.setattr(roll_call.RollCall, "_watch", lambda self: None)  # it ends the process

    def start(host, hosts=3, minutes=1.0):
        cluster = Cluster("Slurm", address, hosts, host, names=NAMES[:hosts])
        return pool.submit(roll_call.RollCall(cluster, minutes).take)

    return start


def test_a_late_host_is_named_and_waited_for(join, monkeypatch, capsys):
    monkeypatch.setattr(roll_call, "REMINDER_SECONDS", 1.0)
    early, said = [join(0), join(2)], ""
    while said.count("Waiting for host 1 (node1), ") < 4 and not early[0].done():
        said += capsys.readouterr().err
        time.sleep(0.05)
    assert not any(host.done() for host in early)
    assert [host.result(60) for host in (*early, join(1))] == [None] * 3


def test_a_host_that_never_comes_is_named_on_all_the_others(join):
    for host in (join(0, minutes=0.03), join(1)):
        with pytest.raises(HostLost, match=r"in vain for host 2 \(node2\).*--wait-minutes"):
            host.result(60)


def test_a_missing_first_host_is_named_with_its_address(join):
    with pytest.raises(HostLost, match=r"in vain for host 0 \(node0\) at 127.0.0.1:"):
        join(1, minutes=0.001).result(60)


@pytest.mark.parametrize(
    ("others", "message"),
    [([(1, 3), (1, 3)], "Two hosts have the number 1"), ([(1, 2)], "host 1 expects 2")],
)
def test_hosts_that_disagree_are_all_told(join, others, message):
    for host in [join(0), *(join(*other) for other in others)]:
        with pytest.raises((InputError, HostLost), match=message):
            host.result(60)


def test_one_host_can_run_alone_under_a_launcher(monkeypatch):
    monkeypatch.setenv("JAX_NUM_PROCESSES", "2")
    with pytest.raises(InputError, match="JAX_"):
        join_hosts()
    join_hosts(hosts=1)
    assert jax.process_count() == 1


def test_a_port_in_use_is_explained(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        address = f"127.0.0.1:{taken.getsockname()[1]}"
        words = ["train", "--coordinator", address, "--hosts", "2", "--host-id", "0"]
        host = machines.Machine(tmp_path, words, {"JAX_COORDINATOR_BIND_ADDRESS": address})
        assert machines.statuses([host]) == [2]
    assert "Host 0 cannot listen on port" in host.printed


def slurm_tasks(root, code, **env):
    """Two tasks of one Slurm job on this machine, which have homes of their own."""
    env |= {"SLURM_JOB_ID": "7", "SLURM_STEP_NUM_TASKS": "2", "SLURM_NODEID": "0"}
    env |= {"SLURM_STEP_NODELIST": "localhost", "SLURM_STEP_TASKS_PER_NODE": "2"}
    env["JAX_COORDINATOR_ADDRESS"] = env["JAX_COORDINATOR_BIND_ADDRESS"] = machines.free_address()
    code = f"import gc; gc.set_threshold{gc.get_threshold()}\n{code}"
    return [machines.Machine(root / i, [], env | {"SLURM_LOCALID": i}, code) for i in ("0", "1")]


def test_a_program_that_has_started_jax_alone_is_told_to_join_first(monkeypatch):
    task = tasks.bandit()
    policy = task.policy()
    monkeypatch.setattr(joining, "_process", joining._Process())
    monkeypatch.setattr(launchers, "detect", lambda: Cluster("Slurm", "127.0.0.1:1", 2, 1))
    with pytest.raises(InputError, match=r"Host 1 of 2 \(Slurm\) cannot join.*join_hosts\(\)"):
        train("grpo", policy, task, steps=1)
    join_hosts(hosts=1)
    assert joining.is_settled()


def test_python_joins_its_hosts_and_chooses_a_mesh(model_folder, tmp_path):
    code = f"""
import sys
from jaxrl_llm import policies, tasks, train
policy = policies.language_model({str(model_folder)!r}, max_new_tokens=2)
task = tasks.TextTask([{{"prompt": "Q", "completion": x}} for x in "AB"])
run = train("sft", policy, task, steps=1, prompts=2)
print("loss", run.metrics["loss"], flush=True)
sys.exit()
"""
    first, second = machines.finish(slurm_tasks(tmp_path, code))
    assert "Chose --mesh data=2 for 2 x cpu on 2 hosts" in first
    assert "Chose" not in second
    assert "lost" not in first + second
    assert re.findall("loss .*", first)[-1] == re.findall("loss .*", second)[-1]


def test_an_exception_in_one_hosts_program_ends_the_other_that_waits_for_it(tmp_path):
    code = """
import jaxrl_llm
from jaxrl_llm.hosts import is_first, meet, roll_call
roll_call._GRACE_SECONDS = 0
jaxrl_llm.join_hosts()
assert is_first(), "a bug"
meet()
"""
    started = slurm_tasks(tmp_path, code)
    assert machines.statuses(started) == [1, 1]
    assert re.search("Ended with host 1 .* It raised AssertionError: a bug", started[0].printed)


def test_two_slurm_tasks_evaluate_sweep_and_export_as_one_process_does(
    model_folder, tmp_path, monkeypatch
):
    """The tasks have homes of their own, and so share no compilation cache."""
    (tmp_path / "my.py").write_text(REWARD)
    (tmp_path / "d.jsonl").write_text("".join(f'{{"prompt": "Q{i}"}}\n' for i in range(5)))
    text = (
        f"--model {model_folder} --data {tmp_path}/d.jsonl --reward {tmp_path}/my.py:low "
        "--max-new-tokens 4"
    )

    (tmp_path / "method.py").write_text(METHOD)
    own = f"{tmp_path}/method.py:own {text} --steps 2"
    (tmp_path / "game.py").write_text(GAME)
    game = f"--model {model_folder} --env {tmp_path}/game.py:Game --held-out 4 --max-turns 2"
    game += " --max-turn-tokens 2 --max-new-tokens 32 --lr 0.01"

    def commands(out, mesh):
        lines = [
            f"eval {text} --samples 2 --batch 8 {mesh} --out {out}/eval",
            f"sweep rloo --task bandit --grid lr=0.01,0.02,0.03 --steps 4 --out {out}/device",
            f"sweep rloo {text} --grid lr=0.01,0.02 --steps 2 --group 2 --out {out}/text",
            f"train rloo {game} --steps 2 --group 2 --set lag=1 {mesh} --out {out}/game",
            f"train {own} --lr 0.01 {mesh} --out {out}/own",
            f"sweep {own} --grid lr=0.01,0.02 {mesh or '--mesh fsdp=2'} --out {out}/lanes",
        ]
        return [line.split() for line in lines]

    one, two = tmp_path / "one", tmp_path / "two"
    code = f"""
import sys
from jaxrl_llm import policies
from jaxrl_llm.cli import main
assert not any(map(main, {commands(two, "")}))
policies.language_model({str(model_folder)!r}, mesh={{"fsdp": 2}}).export({str(two / "model")!r})
sys.exit()
"""
    started = slurm_tasks(tmp_path, code, JAX_COMPILATION_CACHE_DIR="cache")
    monkeypatch.chdir(tmp_path)
    alone = [main(words) for words in commands(one, "--mesh data=1")]
    first, second = machines.finish(started)
    assert alone == [0] * 6
    assert "Chose --mesh data=2 for 2 x cpu on 2 hosts" in first
    assert "the hosts share no compilation cache" in first
    assert second.startswith("Host 1 of 2 (Slurm) is joining")
    assert "Done" not in second

    for log in ("eval/graded.jsonl", "eval/greedy.jsonl"):
        assert read_lines(two / log) == read_lines(one / log) != []
    for log, name in (("metrics", "reward"), ("metrics", "grad_norm"), ("held_out", "reward")):
        found, wanted = ([x[name] for x in read_lines(y / f"game/{log}.jsonl")] for y in (two, one))
        assert min(wanted) > 0
        assert_close(found, wanted, 1e-4)
    assert read_lines(two / "own/samples.jsonl") == read_lines(one / "own/samples.jsonl") != []
    found, wanted = (
        [x["grad_norm"] for x in read_lines(y / "own/metrics.jsonl")] for y in (two, one)
    )
    assert_close(found, wanted, 1e-4)
    graded = [int(Path(home, "graded.txt").read_text().split()[0]) for home in "01."]
    assert graded == [8, 7, 15]
    for sweep in ("device", "text", "lanes"):
        found, wanted = (Runs.load(out / sweep).metrics for out in (two, one))
        assert np.all(wanted["grad_norm"] > 0)
        for name in ("reward", "grad_norm"):
            assert_close(found[name].values, wanted[name].values, 1e-4)
    weights = (load_file(x / "model.safetensors") for x in (two / "model", model_folder))
    assert_close(*weights, 0)
