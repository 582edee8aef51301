"""Learning from a frozen teacher."""

import json
import shutil

import jax
import numpy as np
import pytest
import tiny
from tiny import ONE, SGD, FirstToken, assert_close

from jaxrl_llm import InputError, Method, advantages, learner, losses, policies, sweep, tasks, train

QUIET = {"mesh": ONE, "progress": False}
TEACHER = tiny.table().replace(params=jax.random.normal(jax.random.key(0), (8, 3)))


def test_a_student_comes_to_match_its_teacher_whatever_the_rewards():
    options = {"steps": 300, "lr": 0.1, "decay_steps": 300, "teacher": TEACHER}
    run = train("distill", tiny.table(), FirstToken(size=8), **options, **QUIET)
    assert_close(jax.nn.softmax(run.policy.params), jax.nn.softmax(TEACHER.params), 0.01)
    assert run.metrics["kl_teacher"][-1] < 1e-3 < 0.1 < run.metrics["kl_teacher"][0]


def test_the_teachers_term_adds_to_another_methods_advantage():
    def added(rewards, sampler_logp, teacher_logp):
        return advantages.dr_grpo(rewards)[..., None] + 0.3 * (teacher_logp - sampler_logp)

    def change(method, **settings):
        mine = learner(method, tiny.table(), FirstToken(size=8), teacher=TEACHER, **SGD, **settings)
        return mine.step(mine.init(0))[0].params

    by_hand = change(Method(added, losses.clipped(aggregation=losses.seq_mean_token_sum_norm)))
    assert_close(change("dr-grpo", distill_coef=0.3), by_hand)
    assert np.abs(by_hand - change("dr-grpo")).max() > 1e-3


def test_prompts_alone_are_enough_and_the_held_out_kl_falls(model_folder, tmp_path, capsys):
    """The teacher is wider, and its head has more spare rows."""
    tiny.save_model(tmp_path, "llama", hidden_size=48, vocab_size=300, initializer_range=0.2)
    tiny.save_tokenizer(tmp_path)
    student, teacher = (
        policies.language_model(x, max_new_tokens=3) for x in (model_folder, tmp_path)
    )
    # A random teacher's tastes would be new at each prompt. A shared input gives it lasting ones.
    teacher = teacher.replace(
        params=teacher.params
        | {"embedding": teacher.params["embedding"] + 2 * np.cos(np.arange(48, dtype="f"))}
    )
    rows = [{"prompt": f"{x}?"} for x in "ABCDEFGHIJKLMNOPQRSTUVWXYZ"]
    task = tasks.TextTask(rows[:12], [], held_out=rows[12:])
    run = train("distill", student, task, teacher=teacher, steps=40, lr=0.01, group=16, mesh=ONE)
    before, after = run.held_out
    assert after["kl_teacher"] < 0.8 * before["kl_teacher"]
    assert (after["reward"], after["problems"]) == (-after["kl_teacher"], 14)
    assert_close(run.metrics["reward"], -run.metrics["kl_teacher"])
    said = capsys.readouterr().err
    assert "Held-out KL to the teacher after 40 steps" in said
    assert "tied" not in said


def test_a_teacher_that_does_not_suit_is_named(model_folder, tmp_path, capsys):
    import transformers

    student = policies.language_model(model_folder, max_new_tokens=3)
    task = tasks.TextTask([{"prompt": "A"}], [])
    tiny.save_model(tmp_path, "qwen2")
    tiny.save_tokenizer(tmp_path)
    text = (tmp_path / "tokenizer.json").read_text()
    (tmp_path / "tokenizer.json").write_text(text.replace("<|im_start|>", "<|begin|>"))
    assert "<|begin|>" in transformers.AutoTokenizer.from_pretrained(tmp_path).get_vocab()
    with pytest.raises(InputError, match=r"'<\|im_start\|>' has the id 258"):
        learner("distill", student, task, teacher=policies.language_model(tmp_path))
    with pytest.raises(InputError, match="teacher must be a Policy"):
        learner("distill", student, task, teacher="a/name")
    with pytest.raises(InputError, match="this task has no reward"):
        train("grpo", student, task, teacher=student, steps=1)
    learner("distill", student, task, teacher=student.replace(stop_ids=(257,)))
    assert "stops at the tokens [259] and the teacher at [257]" in capsys.readouterr().err


def test_a_base_student_is_warned_of_an_instruct_teacher(model_folder, tmp_path, capsys):
    def stopping_at(ids):
        folder = shutil.copytree(model_folder, tmp_path / str(len(ids)))
        for file in (folder / "config.json", folder / "generation_config.json"):
            file.write_text(json.dumps(json.loads(file.read_text()) | {"eos_token_id": ids}))
        return policies.language_model(folder, max_new_tokens=3)

    base, instruct = stopping_at([257]), stopping_at([259, 257])
    task = tasks.TextTask([{"prompt": "A"}], [])
    learner("distill", instruct, task, teacher=instruct)
    assert "stops at" not in capsys.readouterr().err
    learner("distill", base, task, teacher=instruct)
    assert "stops at the tokens [257] and the teacher at [257, 259]" in capsys.readouterr().err


def test_a_run_resumes_only_with_its_teacher(tmp_path):
    def go(teacher):
        train(
            "distill",
            tiny.table(),
            FirstToken(size=8),
            teacher=teacher,
            steps=1,
            out=tmp_path,
            **QUIET,
        )

    go(TEACHER)
    with pytest.raises(InputError, match="teacher_weights was"):
        go(tiny.table())


def test_whole_distributions_are_distilled_on_the_datas_own_responses(model_folder):
    student = policies.language_model(model_folder, max_new_tokens=4)
    teacher = student.replace(params=jax.tree.map(lambda x: 3 * x, student.trainable().params))
    task = tasks.TextTask([{"prompt": f"{x}?", "completion": x * 2} for x in "ABCDEFGH"], [])
    options = {"teacher": teacher, "offline": True, "steps": 20, "lr": 0.01, "progress": False}
    runs = sweep("distill", student, task, grid={"beta": [0, 0.5, 1]}, seeds=1, **options)
    first, last = np.asarray(runs.metrics["loss"])[:, 0, [0, -1]].T
    assert np.all(last < 0.7 * first)
    assert len(set(first.tolist())) == 3


def test_a_teachers_logits_are_at_the_sampling_temperature():
    teacher = tiny.language_model()
    step = learner("distill", teacher.replace(temperature=0.5), teacher=teacher, divergence="jsd")
    state = step.init()
    _, metrics = step.update(state, step.sample(state, tiny.prompts([1, 2], [3])))
    assert abs(metrics["loss"]) < 1e-6
    assert abs(metrics["kl_teacher"]) < 1e-6
