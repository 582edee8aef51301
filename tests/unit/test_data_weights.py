"""Several sources of data: their names and weights, the order of prompts, and held-out rows."""

import collections
import dataclasses
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from written import anything, pick

from jaxrl_llm import InputError, data, evaluate_completions, methods, tasks
from jaxrl_llm.data import source_names
from jaxrl_llm.run import checks, earlier_rows
from jaxrl_llm.run.progress import Progress
from jaxrl_llm.step import order
from jaxrl_llm.step.mixture import Mixture
from jaxrl_llm.step.state import State
from jaxrl_llm.tasks.text import notes_for


def questions(name, count):
    return [{"question": f"{name} number {i}?", "answer": str(i)} for i in range(count)]


@pytest.fixture
def files(save):
    return [save(questions("Big", 40), "big.jsonl"), save(questions("Small", 12), "small.parquet")]


def sizes(rows):
    return collections.Counter(source_names.of_rows(rows))


def setup_of(counts, weights, prompts, **method):
    """What `order` reads, for sources with these `counts` of rows, which are not kept together."""
    source = np.random.default_rng(0).permutation(np.repeat(np.arange(len(counts)), counts))
    shares = weights and tuple(np.divide(weights, sum(weights)).tolist())
    return types.SimpleNamespace(
        method=types.SimpleNamespace(prompts=prompts, carry=0, **method),
        mixture=Mixture(source, tuple("abcdef"[: len(counts)]), shares),
        num_prompts=len(source),
        columns={},
    )


def test_without_weights_the_order_is_that_of_one_source():
    epochs = [np.random.default_rng([5, epoch]).permutation(10) for epoch in range(3)]
    ids = order.next_on_host(setup_of([7, 3], None, 20), 5, 4)
    assert ids.tolist() == np.concatenate(epochs)[4:24].tolist()


@given(
    st.lists(st.sampled_from([0, 0.001, 0.3, 1, 2, 7]), min_size=2, max_size=6).filter(any),
    st.integers(0, 2**32 - 1),
    st.sampled_from([0, 3, 10**9]),
    st.integers(1, 9),
)
def test_every_batch_follows_the_weights_and_each_source_has_its_own_epochs(
    weights, seed, start, prompts
):
    counts = [5, 11, 1, 3, 8, 2][: len(weights)]
    setup = setup_of(counts, weights, prompts)
    batches = [order.next_on_host(setup, seed, start + i * prompts) for i in range(30)]
    whole = order.next_on_host(setup_of(counts, weights, 30 * prompts), seed, start)
    assert np.concatenate(batches).tolist() == whole.tolist()
    source, shares = setup.mixture.source, np.array(setup.mixture.shares)
    for ids in (*batches, whole):
        gaps = np.bincount(source[ids], minlength=len(counts)) - len(ids) * shares
        assert (np.abs(gaps) < 1 + shares * (len(counts) - 2) + 1e-6).all()
    visits = np.bincount(whole, minlength=len(source))
    assert not visits[shares[source] == 0].any()
    assert all(np.ptp(visits[source == i]) <= (2 if start else 1) for i in range(len(counts)))


def test_a_seed_keeps_the_weighted_order_that_its_stored_runs_resume_by():
    setup, stored = setup_of([4, 3], [2, 1], 12), [6, 2, 4, 5, 0, 3, 0, 6, 1, 2, 5, 3]
    assert order.next_on_host(setup, 0, 0).tolist() == stored
    assert order.next_on_host(setup, 1, 0).tolist() != stored


def drawn_by(curriculum, weights):
    """The sources, and the ids `[steps, rounds, P]` of 200 steps."""
    setup = setup_of([9, 6, 5], weights, 3, sampling_rounds=2, curriculum=None)
    setup.method.curriculum = lambda: curriculum(setup.mixture.source)

    def ids(step, attempt):
        state = State(None, None, None, jnp.uint32(1), step, step * 6)
        return order.next_on_device(setup, state, attempt)

    every = jax.jit(jax.vmap(jax.vmap(ids, (None, 0)), (0, None)))(jnp.arange(200), jnp.arange(2))
    return setup.mixture.source, np.asarray(every)


def test_weights_choose_the_source_and_a_curriculum_chooses_within_it():
    def curriculum(source):  # which prefers the second source by far, and leaves out four prompts
        return np.where(source == 1, 1000, 1) * (np.arange(20) >= 4)

    source, ids = drawn_by(curriculum, [4, 1, 0])
    assert ids.min() >= 4
    assert {*(source[ids] == 0).sum(-1).ravel()} == {2, 3}
    assert np.bincount(source[ids].ravel()) / ids.size == pytest.approx([0.8, 0.2], abs=0.005)
    assert all(len({*step.ravel()}) == 6 for step in ids)
    assert (source[ids][..., 0] == 1).mean() == pytest.approx(0.2, abs=0.06)


@pytest.mark.parametrize(("wanted", "shares"), [([1, 2], [0, 1]), ([2], [0.8, 0.2])])
def test_a_source_that_the_curriculum_leaves_out_gives_up_its_share(wanted, shares):
    source, ids = drawn_by(lambda source: np.isin(source, wanted), [4, 1, 0])
    assert np.bincount(source[ids].ravel()) / ids.size == pytest.approx(shares, abs=0.005)


def test_sources_get_short_names_however_their_paths_are_written(save, tmp_path, monkeypatch):
    paths = ["x/train.jsonl", "y/train.jsonl", "a.csv", "a.jsonl", "my set v1.2.jsonl.gz"]
    whole = [save("", path) for path in paths]
    names = ["x_train", "y_train", "a.csv", "a.jsonl", "my_set_v1.2"]
    monkeypatch.chdir(tmp_path)
    assert source_names.of_places(whole) == source_names.of_places(paths) == names
    assert source_names.of_places(["openai/gsm8k", "a.csv", "./a.csv"]) == ["gsm8k", "a", "a"]


def test_weights_are_recorded_as_shares_and_change_no_row(files):
    plain = tasks.from_file(files, held_out=8).describe()
    for weights in ([3, 1], np.array([0.3, 0.1]), {"small": 25, "big": 75}):
        task = tasks.from_file(files, held_out=8, data_weights=weights)
        assert task.describe() == plain | {"data_weights": [0.75, 0.25]}
    assert "big 75% (from 35 rows), small 25% (from 9 rows)." in " ".join(task.notes)
    unweighted = dataclasses.replace(task, data_weights=None)
    assert "75%" not in " ".join(unweighted.notes)


@pytest.mark.parametrize(
    ("weights", "message"),
    [
        ([1], r"1 weight for 2 sources \(big, small\)"),
        ([1, float("nan")], "weight of small must be a finite number from 0 up, not nan"),
        ([-1, 2], "weight of big must be"),
        ([1, float("inf")], "weight of small must be"),
        (["3", "1"], "weight of big must be"),
        ([0, 0], "Every weight"),
        ("3,1", "a list or a dict"),
        ({"big": 1}, "no weight for small"),
        ({"big": 1, "small": 1, "smal": 1}, "gives a weight to smal, but only big, small"),
    ],
)
def test_weights_that_cannot_be_used_are_refused(files, weights, message):
    with pytest.raises(InputError, match=message):
        tasks.from_file(files, data_weights=weights)


def test_a_source_with_no_rows_must_have_no_weight(files, save):
    with pytest.raises(InputError, match="needs several sources"):
        tasks.from_file(files[0], data_weights=[1])
    with pytest.raises(InputError, match="big is given twice"):
        tasks.from_file([files[0], files[0]], data_weights=[1, 1])
    twice = tasks.from_file([files[0], files[0]])
    assert (len(twice.rows), Mixture.of(twice, twice.rows)) == (40, None)
    copy = save(questions("Big", 3), "copy.jsonl")
    with pytest.raises(InputError, match=r"weight to copy.*Dropped 3 duplicates"):
        tasks.from_file([*files, copy], data_weights=[1, 1, 1])
    task = tasks.from_file([*files, copy], data_weights=[1, 1, 0])
    assert Mixture.of(task, task.rows).shares == (0.5, 0.5)
    with pytest.raises(InputError, match="weight to small, but only big"):
        Mixture.of(task, task.rows[:40])  # as when its prompts are all too long
    with pytest.raises(InputError, match=r"weight to small.*held-out question"):
        tasks.from_file(files, data_weights=[1, 1], held_out=files[1])


@pytest.mark.parametrize(
    ("count", "wanted"), [(2, (1, 1)), (6, (3, 3)), (12, (9, 3)), (26, (20, 6)), (50, (39, 11))]
)
def test_sources_give_equally_many_held_out_rows_while_they_can_spare_them(files, count, wanted):
    task = tasks.from_file(files, held_out=count)
    assert sizes(task.held_out) == dict(zip(("big", "small"), wanted, strict=True))
    alone = tasks.from_file(files[1], held_out=wanted[1])
    assert pick(task.held_out[wanted[0] :], "prompt") == pick(alone.held_out, "prompt")


def test_a_stored_run_keeps_the_rows_that_it_held_out_of_its_sources_pooled(files, save):
    pooled = tasks.from_file(save(questions("Big", 40) + questions("Small", 12)), held_out=6)
    task, stored = tasks.from_file(files, held_out=6), {"data": pooled.describe()["data"]}
    assert task.describe()["data"] != stored["data"]
    restored = earlier_rows.restored(task, stored, Progress(False))
    assert pick(restored.held_out, "prompt") == pick(pooled.held_out, "prompt")
    assert sizes(restored.rows).keys() == {"big", "small"}


def test_several_held_out_sources_keep_their_names(files, save):
    tests = [save(questions(name, 2), f"{name}.jsonl") for name in ("easy", "hard")]
    assert sizes(tasks.from_file(files[0], held_out=tests).held_out) == {"easy": 2, "hard": 2}


def test_each_source_is_scored_as_it_would_be_alone():
    rows = [
        {"id": i // 2, "completion": f"It is {i % 3}.", "answer": "1", "_data_source": "ab"[i > 7]}
        for i in range(22)
    ]
    scores = evaluate_completions(rows, progress=False).scores
    assert next(iter(scores)) == "avg@2"
    for source, own in (("a", rows[:8]), ("b", rows[8:])):
        alone = evaluate_completions([x | {"_data_source": None} for x in own], progress=False)
        assert [*alone.scores] == ["avg@2", "pass@2", "majority@2"]
        assert all(scores[f"source/{source}/{name}"] == x for name, x in alone.scores.items())


OWN = {"Weight": 0.5, "difficulty": 3, "solution": "Add them up, and it is 2.", "hint": "Count."}


@pytest.mark.parametrize("name", ["a.jsonl", "a.parquet", "a.csv"])
@pytest.mark.parametrize(
    "targets", [{"answer": "2"}, {"completion": "Two"}, {"chosen": "Two", "rejected": "Six"}]
)
def test_rows_that_differ_in_a_column_that_the_method_reads_are_kept(save, name, targets):
    first = {"question": "1 + 1?", **targets, **OWN}
    rows = [first, first, first | {"Weight": 2.5}, first | {"solution": "It is 2, by counting."}]
    table = "\n".join(",".join(f'"{x}"' for x in line) for line in [first, *map(dict.values, rows)])
    path = save(table if name == "a.csv" else rows, name)
    task = tasks.from_file(path, [anything], columns=["weight", "solution"])
    assert [[str(row[x]) for x in OWN] for row in task.rows] == [
        [str(row[x]) for x in OWN] for row in rows[1:]
    ]
    assert len(data.load(path).rows) == 3
    method = methods.grpo()
    weighted = dataclasses.replace(method, advantage=lambda r, weight: r * weight[:, None])
    with pytest.raises(InputError, match=r"from_file columns=\['weight'\]"):
        checks.check_method(weighted, tasks.from_file(path, [anything]))


def test_a_column_that_the_method_reads_is_not_called_unused(save):
    task = tasks.from_file(save([{"question": "1 + 1?", "answer": "2", **OWN}]))
    assert "not sent to the model: Weight, difficulty, hint." in task.notes[-1]
    assert notes_for(task, {"weight", "hint"})[-1].endswith("model: difficulty.")
    assert "not sent" not in " ".join(notes_for(task, OWN))
