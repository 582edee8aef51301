"""Several sources as one table, and `--where`."""

import functools
import json
from pathlib import Path

import pytest

from jaxrl_llm import data, rewards, tasks
from jaxrl_llm.cli import main
from jaxrl_llm.data import problems
from jaxrl_llm.data.table import load_for

LEVELS = ["Level 1", "Level 3", "Level 5", "Level ?", "Level 3"]


def write(name, *rows):
    Path(name).parent.mkdir(exist_ok=True)
    Path(name).write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    return name


def asking(text):
    return [{"role": "user", "content": text}]


def answers(table):
    return [row["answer"] for row in table.rows]


@pytest.fixture(autouse=True)
def mix(tmp_path, monkeypatch):
    """Files laid out as DAPO-Math-17k and as MATH."""
    monkeypatch.chdir(tmp_path)
    dapo = [{"prompt": asking(f"D{i}"), "reward_model": {"ground_truth": f"1{i}"}} for i in (0, 1)]
    math = [
        {"problem": f"M{i}", "level": level, "type": "AB"[i % 2], "solution": rf"So \boxed{{{i}}}."}
        for i, level in enumerate(LEVELS)
    ]
    return [write("dapo.jsonl", *dapo, *dapo), write("math.jsonl", *math)]


@pytest.mark.parametrize(
    "where",
    [
        {"level?": ["Level 3", "Level 5"]},
        "Level?=Level 3, Level 5",
        ["level?=Level 3", "LEVEL?=Level 5"],
    ],
)
def test_two_layouts_mix_and_a_filter_may_spare_the_one_without_its_column(mix, where):
    table = data.load(mix, where=where)
    assert [row["prompt"] for row in table.rows] == [*map(asking, ["D0", "D1", "M1", "M2", "M4"])]
    assert answers(table) == ["10", "11", "1", "2", "4"]
    assert ([*table.dropped.values()], table.duplicates) == (
        [["1 of math.jsonl", "4 of math.jsonl"]],
        2,
    )
    said = "\n".join(table.notes).lower()
    for note in (
        "dropped 2 rows with level other than level 3 or level 5",
        "dapo.jsonl: it has no column level",
        "dapo.jsonl: took 2 rows",
        "math.jsonl: took 3 rows",
    ):
        assert note in said


@pytest.mark.parametrize(
    ("where", "kept"),
    [
        ("n=3", "abc"),
        ({"n": 3.0}, "abc"),
        ("n=3.0", "abc"),
        ({"n": range(3, 5), "meta.ok": True}, "ad"),
        ("meta.ok=false", "b"),
        (r"tags=x\,y", "c"),
        ("tags=x,z", "ab"),
    ],
)
def test_values_match_as_one_would_type_them(where, kept):
    source = write(
        "rows.jsonl",
        {"prompt": "a", "n": 3, "meta": {"ok": True}, "tags": ["x", "y"]},
        {"prompt": "b", "n": 3.0, "meta": {"ok": False}, "tags": "z"},
        {"prompt": "c", "n": "3", "tags": "x,y"},
        {"prompt": "d", "n": 4, "meta": {"ok": True}, "tags": []},
        {"prompt": "e", "n": None},
    )
    table = data.load(source, where=where)
    assert "".join(row["prompt"] for row in table.rows) == kept
    assert sum(map(len, table.dropped.values())) == 5 - len(kept)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--where lvl=3", "lvl, but dapo.jsonl has the columns prompt, reward_model; math.jsonl"),
        ("--where type=A", "leaves no row of dapo.jsonl, which has no column type"),
        ("--where level?=3", "level=3. In that column, math.jsonl has Level 1, Level 3, Level 5,"),
        ("--where type?=A,C", "no row has type=C. In that column, math.jsonl has A, B."),
        ("other.jsonl --where type?=A", "leaves no row of other.jsonl: under type it has Z"),
        ("late.jsonl --where type?=A", "late.jsonl, row 1001: it has the column type"),
        ("--where level", "Write --where as COLUMN=A,B"),
        ("--where level=", "lacks a column or a value"),
        ("--prompt-column q", "and no q"),
        ("--split test", "is one file"),
        ("--language de --references de.txt", "--references goes with one text file"),
        ("absent.jsonl", "Cannot read absent.jsonl"),
    ],
)
def test_a_mix_that_cannot_be_made_is_explained(mix, capsys, words, message):
    write("other.jsonl", {"prompt": "Q", "type": "Z"})
    write("late.jsonl", *[{"prompt": "Q"}] * 1000, {"prompt": "R", "type": "B"})
    assert main(["data", *mix, *words.split()]) == 2
    assert message in capsys.readouterr().err


def test_an_empty_filter_or_one_that_spares_every_source_keeps_every_row(mix):
    for where in ([""], "level?=3"):
        assert answers(data.load(mix[0], where=where)) == ["10", "11"]


def test_two_files_give_what_one_with_all_their_rows_does():
    rows = [
        {"question": q, "answer": a, "id": i}
        for i, (q, a) in enumerate(zip("ABAAB", "12132", strict=True))
    ]
    load = functools.partial(load_for, problems.columns_read([rewards.math]))
    whole = load(write("all.jsonl", *rows))
    parts = load([write("a/x.jsonl", *rows[:2]), write("b/x.jsonl", *rows[2:])])
    place = {"_row": 0, "_data_source": ""}
    assert [x | place for x in parts.rows] == [x | place for x in whole.rows]
    assert (answers(parts), parts.duplicates, parts.chat) == (["1", "2", "3"], 2, True)
    assert parts.rows[-1]["_row"] == "2 of b/x.jsonl"


def test_each_source_keeps_its_own_way_of_being_sent_and_its_own_columns():
    plain = write("plain.jsonl", {"prompt": "P", "answer": "1"})
    Path("odd.csv").write_text("ask,answer\nO,2\n")
    Path("usual.csv").write_text("question,answer\nU,3\n")
    sources = [plain, "odd.csv", "usual.csv"]
    task = tasks.from_file(sources, prompt_column="ask")
    assert ([x["prompt"] for x in task.rows], task.chat) == (["P", asking("O"), asking("U")], False)
    task = tasks.from_file(sources, prompt_column="ask", chat=True)
    assert ([x["prompt"] for x in task.rows], task.chat) == (["P", "O", "U"], True)


def test_a_split_is_for_the_folders_and_a_held_out_source_is_not_filtered(mix):
    for split in ("train", "test"):
        rows = [{"problem": f"{split} {x}", "answer": split + x, "level": x} for x in "12"]
        write(f"set/{split}.jsonl", *rows)
    assert answers(data.load([mix[0], "set"], split="test")) == ["10", "11", "test1", "test2"]
    task = tasks.from_file(["set"], where="level=2", held_out_split="test")
    assert [x["answer"] for x in (*task.rows, *task.held_out)] == ["train2", "test2"]
    task = tasks.from_file(mix, where="level?=Level 3", held_out="set/test.jsonl")
    assert [x["answer"] for x in task.held_out] == ["test1", "test2"]


def test_one_source_keeps_the_identity_that_runs_have_recorded():
    source = write("one.jsonl", {"instruction": "Q", "answer": "1", "rubric": "1. Is kind"})
    recorded = {
        "task": "one.jsonl",
        "data": "2143d4534c5143bb",
        "rewards": ("math",),
        "monitors": (),
    }
    recorded |= {"reward_settings": [None], "chat": True, "system": None}
    assert tasks.from_file(source).describe() == tasks.from_file([source]).describe() == recorded


def test_eval_does_not_pool_a_benchmark(mix, model_folder, capsys):
    assert main(["eval", "--model", str(model_folder), "--data", "aime24", "--data", mix[0]]) == 2
    assert "aime24 is a benchmark, which is scored by itself" in capsys.readouterr().err
