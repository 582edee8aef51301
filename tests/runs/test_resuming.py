"""What a folder accepts as the same run or sweep, and what it refuses."""

import json
import shutil
from functools import partial
from pathlib import Path

import numpy as np
import optax
import pytest
import stored
import tiny
from tiny import ONE, FirstToken

from jaxrl_llm import InputError, _user_files, methods, policies, sweep, tasks, train
from jaxrl_llm.run import earlier_code, identity, user_code

MINE = """
from functools import partial
from types import SimpleNamespace

import jax
import jax.numpy as jnp
from jaxrl_llm import Method, advantages, losses

FLOOR = -50
config = SimpleNamespace(cap=1000, unused=1)

@jax.jit
def likely(logp):
    return logp > FLOOR  # a comment

class Capped:
    def __init__(self, longest):
        self.longest = longest

    def __call__(self, rewards, mask):
        return jnp.where(mask.sum(-1) < self.longest, advantages.grpo(rewards), 0)

def term(logp, old_logp, advantages):
    "A docstring."
    return -jnp.minimum(advantages, config.cap) * logp * likely(old_logp) * (old_logp < 77)

def mine(weight=1.0):
    return Method(Capped(500), weight * losses.per_token(term).where(lambda rewards: rewards < 99))
"""


def loaded(folder, text):
    """The recipe in a new file, which no cache has seen."""
    path = folder / f"mine_{len(list(folder.glob('*.py')))}.py"
    path.write_text(text)
    return _user_files.load(path).mine


def run(method, out, **options):
    defaults = {"steps": 2, "mesh": ONE, "progress": False}
    return train(method, tiny.table(), FirstToken(size=8), out=out, **defaults | options)


def swept(method, out, **options):
    defaults = {"steps": 2, "grid": {"lr": [0.1]}, "progress": False}
    return sweep(method, tiny.table(), FirstToken(size=8), out=out, **defaults | options)


@pytest.mark.parametrize(
    ("old", "new", "counts"),
    [
        ("< 77", "< 78", True),
        ("FLOOR = -50", "FLOOR = -60", True),
        ("logp > FLOOR", "logp >= FLOOR", True),
        ("cap=1000", "cap=2000", True),
        ("Capped(500)", "Capped(600)", True),
        ("rewards < 99", "rewards < 98", True),
        ("unused=1", "unused=2", False),
        ("# a comment", "\n\n", False),
        ("A docstring.", "Another.", False),
    ],
)
def test_an_edit_to_a_users_code_counts_unless_it_cannot_change_the_result(
    tmp_path, old, new, counts
):
    made = [loaded(tmp_path, text)() for text in (MINE, MINE.replace(old, new))]
    before, after = (user_code.sources(x.advantage, x.loss) for x in made)
    assert (before != after) == counts


def test_code_typed_at_a_prompt_is_told_apart_too():
    first, second, again = (eval(f"lambda old_logp: old_logp > {x}") for x in (-5, -3, -5))
    assert user_code.sources(first) == user_code.sources(again) != user_code.sources(second)


def test_a_built_in_method_has_no_source_to_record():
    assert (
        user_code.sources(*(x for m in methods.__all__ for x in vars(methods.named(m)()).values()))
        == []
    )


@pytest.mark.parametrize("go", [run, swept])
def test_a_folder_refuses_an_edited_loss_and_names_the_line(tmp_path, go):
    go(loaded(tmp_path, MINE), tmp_path / "out")
    go(loaded(tmp_path, "# moved down\n" + MINE), tmp_path / "out")
    with pytest.raises(InputError, match=r"code has changed at `FLOOR = -[56]0`"):
        go(loaded(tmp_path, MINE.replace("-50", "-60")), tmp_path / "out")


def test_a_folder_with_the_earlier_record_of_code_tells_an_edit_from_none(tmp_path, capsys):
    """The record is written out here as release 0.2.0 wrote it."""
    text = """
from jaxrl_llm import Method, advantages, losses
KEY = "hush"
def scaled(rewards):
    return advantages.grpo(rewards) * len(KEY)
mine = Method(scaled, losses.clipped())
"""
    out = tmp_path / "out"
    run(loaded(tmp_path, text), out)
    config = json.loads((out / "config.json").read_text())
    del config["settings"]["earlier_code"]
    config["settings"] |= {
        "method_source": [
            "KEY = 'hush'\ndef scaled(rewards):\n    return advantages.grpo(rewards) * len(KEY)"
        ],
        "reward_source": earlier_code.digest(FirstToken(size=8).rewards),
    }
    (out / "config.json").write_text(json.dumps(config))
    with pytest.raises(InputError, match="method's code has changed"):
        run(loaded(tmp_path, text.replace("hush", "mute")), out)
    run(loaded(tmp_path, text), out, steps=3)
    assert "has changed" not in capsys.readouterr().err
    assert "hush" not in (out / "config.json").read_text()


def test_the_rewards_of_a_stored_run_are_still_told_from_edited_ones():
    path = Path(__file__).parents[1] / "format_1_ffd7290/own"
    before = json.loads((path / "config.json").read_text())["settings"]
    for reward, is_edited in ((stored.checksum, False), (stored.logits, True)):
        now = {"earlier_code": {"reward": earlier_code.digest([reward])}}
        assert identity.rewards_were_edited(before, now) == is_edited


def test_a_folder_refuses_another_setting_inside_its_optimiser(tmp_path):
    run("rloo", tmp_path, optimizer=partial(optax.adam, b2=0.999))
    with pytest.raises(InputError, match="optimiser or schedule has changed"):
        run("rloo", tmp_path, optimizer=partial(optax.adam, b2=0.99))


def test_lost_metrics_are_named_and_stay_empty(tmp_path, capsys):
    whole = run("rloo", tmp_path, steps=4).metrics["grad_norm"]
    log = tmp_path / "metrics.jsonl"
    log.write_text("".join(log.read_text().splitlines(keepends=True)[:2])[:-20])
    resumed = run("rloo", tmp_path, steps=5).metrics
    assert "metrics.jsonl has lost 3 step(s), from 2 to 4" in capsys.readouterr().err
    assert resumed["step"].tolist() == [1, 2, 3, 4, 5]
    assert np.isnan(resumed["grad_norm"]).tolist() == [False, True, True, True, False]
    assert resumed["grad_norm"][0] == whole[0]


def test_a_run_resumes_after_its_model_and_data_move_and_names_an_edited_reward(
    model_folder, tmp_path, capsys
):
    def go(model, name, reward, steps):
        task = tasks.TextTask([{"prompt": "A"}], [reward], name=name)
        policy = policies.language_model(model, max_new_tokens=2)
        options = {"prompts": 1, "group": 2, "mesh": ONE, "progress": False}
        return train("rloo", policy, task, steps=steps, out=tmp_path / "run", **options)

    go(model_folder, "a.csv", lambda completion_ids: [x[0] for x in completion_ids], 1)
    moved = shutil.copytree(model_folder, tmp_path / "moved")
    resumed = go(moved, "b.csv", lambda completion_ids: [-x[0] for x in completion_ids], 2)
    assert (resumed.metrics["reward"] > 0).tolist() == [True, False]
    assert "A reward's code has changed" in capsys.readouterr().err
    tiny.save_model(moved, "qwen2")
    with pytest.raises(InputError, match="starting_policy was"):
        go(moved, "b.csv", lambda completion_ids: [0, 0], 3)


@pytest.mark.parametrize("go", [run, swept])
def test_dcpo_without_dynamic_clipping_goes_on_with_the_bounds_of_the_first_release(tmp_path, go):
    old = {"dynamic_clipping": False, "eps_low": 0.16, "dual_clip": 10.0}
    go("dcpo", tmp_path, **old)
    go("dcpo", tmp_path, steps=3, dynamic_clipping=False)
    settings = json.loads((tmp_path / "config.json").read_text())["settings"]
    assert old.items() <= settings.get("methods", [settings])[0].items()
