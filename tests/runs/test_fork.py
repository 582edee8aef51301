"""Forks: runs and sweeps that go on from the whole state of another run's checkpoint."""

import json
import shutil

import numpy as np
import optax
import pytest
from tiny import ONE, assert_close, untimed

from jaxrl_llm import (
    InputError,
    Method,
    Runs,
    Variable,
    advantages,
    compare,
    losses,
    policies,
    sweep,
    tasks,
    train,
)
from jaxrl_llm.cli import main
from jaxrl_llm.storage.checkpoints import Checkpoints
from jaxrl_llm.storage.formats import read_lines
from jaxrl_llm.storage.paths import at, remove_tree

TASK = tasks.questions(8, length=2)
POLICY = TASK.policy()


def count(steps):
    return steps + 1


def stateful(lr=0.05):
    """A method with a history, a variable, a moving reference and a queue."""
    loss, variables = losses.clipped() + 0.1 * losses.kl(), {"steps": Variable(0, count)}
    return Method(advantages.sas(), loss, lr=lr, variables=variables, reference_share=0.1, lag=1)


def run(method=stateful, steps=8, task=TASK, **options):
    return train(
        method, task.policy(), task, steps=steps, **{"mesh": ONE, "progress": False} | options
    )


@pytest.fixture(scope="module")
def parent(tmp_path_factory):
    return run(out=tmp_path_factory.mktemp("parent"), seed=1, checkpoint_every=4)


def assert_same(fork, parent):
    assert_close(*((x.policy.params, x.state, x.variables) for x in (fork, parent)), 0)
    np.testing.assert_equal(untimed(fork.metrics), untimed(parent.metrics))


def test_an_unchanged_fork_is_its_parent_and_outlives_it(parent, tmp_path):
    assert_same(run(fork=parent.out / "checkpoints/4"), parent)
    copy = shutil.copytree(parent.out, tmp_path / "parent")
    run(steps=6, fork=copy / "checkpoints/4", out=tmp_path / "fork")
    shutil.rmtree(copy)
    assert_same(run(fork=copy / "checkpoints/4", out=tmp_path / "fork"), parent)
    with pytest.raises(InputError, match=r"at step 4, and .* holds another state"):
        run(steps=9, fork=parent.out, out=tmp_path / "fork")


def test_a_fork_that_dies_before_its_first_checkpoint_begins_again_in_a_bucket(bucket, on_host):
    whole = run(out=f"{bucket}/parent", checkpoint_every=4)
    options, save = (
        {"fork": f"{bucket}/parent/checkpoints/4", "out": f"{bucket}/fork"},
        Checkpoints.save,
    )
    on_host(Checkpoints, "save", lambda *_, **__: pytest.fail("Killed"))
    with pytest.raises(pytest.fail.Exception, match="Killed"):
        run(**options)
    on_host(Checkpoints, "save", save)
    assert_same(run(**options), whole)
    assert [x["step"] for x in read_lines(at(f"{bucket}/fork/metrics.jsonl"))] == [*range(1, 9)]

    options |= {"out": f"{bucket}/sweep", "grid": {"lr": [0.05]}, "progress": False}
    sweep(stateful, POLICY, TASK, steps=6, **options)
    remove_tree(at(f"{bucket}/parent"))
    lane = sweep(stateful, POLICY, TASK, steps=8, **options).policy(lr=0.05, seed=0)
    assert_close(lane.params, whole.policy.params)


def test_changed_settings_act_from_the_fork_on_the_same_samples(parent, capsys):
    fork = run(lr=0.5, fork=parent.out / "checkpoints/4", progress=True)
    assert "differs from its parent: lr was 0.05 and is now 0.5." in capsys.readouterr().err
    assert_close(fork.metrics["lr"], np.repeat([0.05, 0.5], 4))
    assert (fork.metrics["reward"][:5] == parent.metrics["reward"][:5]).all()
    assert fork.metrics["grad_norm"][4] == parent.metrics["grad_norm"][4]
    assert fork.metrics["grad_norm"][5] != parent.metrics["grad_norm"][5]
    other = run(fork=parent.out / "checkpoints/4", seed=2)
    assert (other.metrics["reward"][4:] != parent.metrics["reward"][4:]).any()


def test_another_method_is_told_what_it_cannot_take(tmp_path, capsys):
    before = run("dcpo", steps=4, lr=0.05, out=tmp_path)
    fork = run("ppo", steps=6, fork=tmp_path, lr=0.0, lag=2, optimizer=optax.sgd, progress=True)
    said = capsys.readouterr().err
    assert "afresh: the optimiser's state; the critic; the batches that were sampled ahead." in said
    assert "has no use for: the advantage's state." in said
    assert_close(fork.policy.params, before.policy.params, 0)
    assert np.all(fork.metrics["critic/grad_norm"][4:] > 0)  # so the queue was filled

    other = tasks.questions(8, length=2, seed=1)  # whose prompts have the same ids
    fork = run("dcpo", steps=5, task=other, fork=tmp_path, progress=True)
    assert "starts afresh: the advantage's state." in capsys.readouterr().err
    assert fork.state.visits.sum() == 4


def test_what_cannot_be_forked_is_refused(parent, tmp_path):
    for options, message in (
        ({"fork": tmp_path}, "There is no run's checkpoint"),
        ({"fork": parent.out / "checkpoints/5"}, r"no checkpoint 5. It has the steps \[4, 8\]"),
        ({"fork": parent.out}, "must be above 8"),
        ({"fork": parent.out / "checkpoints/4", "out": parent.out}, "results that are no fork"),
        (
            {"fork": parent.out, "steps": 9, "task": tasks.questions(8)},
            "started from another model",
        ),
    ):
        with pytest.raises(InputError, match=message):
            run(**options)
    with pytest.raises(InputError, match="the policy that its parent started from"):
        train(stateful, parent.policy, TASK, steps=9, fork=parent.out, mesh=ONE)


def test_each_lane_of_a_forked_sweep_is_that_fork(parent, tmp_path):
    options = {"grid": {"lr": [0.05, 0.2]}, "seeds": 2, "max_lanes": 2, "progress": False}
    fork = parent.out / "checkpoints/4"
    sweep(stateful, POLICY, TASK, steps=6, fork=fork, out=tmp_path, **options)
    runs = sweep(stateful, POLICY, TASK, steps=8, fork=fork, out=tmp_path, **options)
    assert Runs.load(tmp_path).metrics["step"].values.tolist() == [5, 6, 7, 8]
    for lr, seed, single in ((0.05, 1, parent), (0.2, 0, run(lr=0.2, seed=0, fork=fork))):
        assert_close(runs.policy(lr=lr, seed=seed).params, single.policy.params, 1e-4)
        lane = runs.metrics["grad_norm"].sel(lr=lr, seed=seed)
        assert_close(lane.values, single.metrics["grad_norm"][4:], 1e-4)
    result = compare(f"{tmp_path}:lr=0.05", f"{tmp_path}:lr=0.2")
    assert result.design == "2 seeds, paired; forks of one parent"


def test_a_sweep_keeps_the_settings_of_its_parents_method_and_says_what_differs(tmp_path, capsys):
    parent, out = tmp_path / "parent", tmp_path / "sweep"
    start = "--task questions --set eps_high=0.4 --mesh data=1 --steps 2"
    assert main(f"train grpo {start} --out {parent}".split()) == 0
    assert main(f"sweep grpo rloo --fork {parent} --steps 3 --out {out}".split()) == 0
    said = capsys.readouterr().err
    assert "with rloo differs from its parent: method was 'grpo'" in said
    assert "with grpo differs" not in said
    assert main(f"train --fork {out} --steps 4".split()) == 2
    assert "is a sweep" in capsys.readouterr().err


def test_compare_pairs_forks_by_their_parents_on_their_own_steps(parent, tmp_path):
    last = {}
    for step, lr in ((4, 0.05), (8, 0.05), (8, 0.3), (4, 0.3)):
        out = tmp_path / str(lr) / str(len(last))
        fork = run(lr=lr, steps=step + 12, fork=parent.out / f"checkpoints/{step}", out=out)
        last[lr, step] = fork.metrics["monitor/accuracy"][-1]
    result = compare(tmp_path / "0.05", tmp_path / "0.3", "monitor/accuracy")
    gaps = np.array([last[0.3, step] - last[0.05, step] for step in (4, 8)])
    assert result.design == "2 seeds, paired"
    assert_close(
        result.interval, tuple(gaps.mean() + np.array([-1, 1]) * 12.7062 * gaps.std()), 1e-4
    )


def test_the_command_takes_the_parents_flags_and_a_text_fork_keeps_its_queues(
    model_folder, tmp_path, monkeypatch, capsys
):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "d.jsonl").write_text("".join(f'{{"prompt": "Q{i}"}}\n' for i in range(9)))
    (tmp_path / "my.py").write_text(
        "def low(completion_ids):\n    return [sum(x) % 7 for x in completion_ids]\n"
    )

    def command(line):
        assert main(line.split()) == 0, capsys.readouterr().err

    def logged(out, name):
        return [x[name] for x in read_lines(tmp_path / out / "metrics.jsonl")]

    command(
        f"train grpo --model {model_folder} --data d.jsonl --reward my.py:low --held-out 2 "
        "--max-new-tokens 4 --lr 0.01 --group 2 --mesh data=1 --set kl_coef=0 --set lag=1 "
        "--seed 3 --set carry=1 --steps 4 --checkpoint-every 2 --out parent"
    )
    command("train --fork parent/checkpoints/2 --steps 3 --out same")
    command("train rloo --fork parent/checkpoints/2 --set lag=2 --out other")
    assert "afresh: the batches that were sampled ahead; the groups that" in capsys.readouterr().err
    wanted, scores = logged("parent", "grad_norm"), read_lines(tmp_path / "parent/held_out.jsonl")
    shutil.rmtree("parent")
    command("train --fork parent/checkpoints/2 --steps 4 --out same")
    assert logged("same", "grad_norm") == wanted
    assert read_lines(tmp_path / "same/held_out.jsonl")[::2] == scores
    assert len(logged("other", "grad_norm")) == 4
    assert min(logged("other", "grad_norm")) > 0
    settings = json.loads((tmp_path / "other/config.json").read_text())["settings"]
    assert [settings[x] for x in ("method", "seed", "lr", "carry")] == ["rloo", 3, 0.01, 1]
    assert policies.language_model("other").max_new_tokens
