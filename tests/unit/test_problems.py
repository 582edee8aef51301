"""Which rows are distinct, and that no held-out question is trained on."""

import dataclasses
import hashlib
import json
import random

import pytest
from written import SYSTEM, anything, bot, pick, user

from jaxrl_llm import InputError, data, rewards, tasks
from jaxrl_llm.run import earlier_rows
from jaxrl_llm.run.progress import Progress
from jaxrl_llm.tasks import TextTask
from jaxrl_llm.tasks.text import for_held_out

LONG = "A barge carries forty crates upstream and returns with half of them. How many stay behind?"


def system(text):
    return {"role": "system", "content": text}


class Puzzle:
    def reset(self, **columns):
        return " The board is empty."

    def get_reward(self):
        return 0.0


class Silent:
    def reset(self, **columns):
        return None

    def get_reward(self):
        return 0.0


@pytest.mark.parametrize("column", ["task_id", "extra_info", "seed", "solution"])
def test_a_column_tells_rows_apart_if_anything_reads_it(save, column):
    values = [{"n": i} if column == "extra_info" else i for i in range(6)]
    path = save([{"question": "Q", "answer": "1", column: x} for x in values * 2])
    names = eval(f"lambda completions, {column}: 0")
    for options, size in [
        ({}, 1),
        ({"rewards": [anything, rewards.think_format]}, 1),
        ({"rewards": [names]}, 6),
        ({"monitors": [names]}, 6),
        ({"rewards": [lambda completions, **columns: 0]}, 6),
        ({"environment": Puzzle}, 6),
    ]:
        assert len(tasks.from_file(path, **options).rows) == size
    assert len(data.load(path).rows) == 6


@pytest.mark.parametrize(
    ("rows", "options"),
    [
        ([{"size": i} for i in range(8)], {"environment": Puzzle}),
        ([{"prompt": [user("")], "size": i} for i in range(8)], {"environment": Puzzle}),
        ([{"prompt": "Play."}] * 8, {"environment": Puzzle}),
        ([{"prompt": "AB"[i % 2], "task_id": i} for i in range(8)], {"environment": Silent}),
        ([{"prompt": "Go.", "task_id": i} for i in range(8)], {"rewards": [lambda task_id: 0]}),
        ([{"prompt": "Name it.", "answer": "abcdefgh"[i]} for i in range(8)], {}),
        ([{"prompt": [system(f"Add {i}."), user("Go.")], "answer": i % 2} for i in range(8)], {}),
    ],
)
def test_rows_with_a_generic_text_are_each_a_problem(save, rows, options):
    task = tasks.from_file(save(rows), held_out=3, **options)
    assert (len(task.rows), len(task.held_out)) == (5, 3)
    assert len(TextTask(rows[:5], held_out=rows[5:], **options).rows) == 5
    if rows[0] != rows[1]:
        assert len(TextTask(rows[:6], held_out=rows[5:], **options).rows) == 5


def test_a_stray_empty_prompt_stays_only_if_reset_fills_it(save):
    path = save([{"prompt": "", "n": 1}, {"prompt": "Q", "n": 2}])
    assert pick(tasks.from_file(path, environment=Puzzle).rows, "n") == [(1,), (2,)]
    assert pick(tasks.from_file(path, environment=Silent).rows, "n") == [(2,)]


def test_an_environment_does_not_make_a_real_question_generic(save):
    rows = [{"question": f"Q{i % 5}", "answer": i % 5, "id": i} for i in range(20)]
    task = tasks.from_file(save(rows), held_out=2, environment=Silent)
    trained, held = ({row["prompt"] for row in side} for side in (task.rows, task.held_out))
    assert (len(trained), len(held), trained & held) == (3, 2, set())


def is_dropped(prompt, held, golds=(None, None)):
    rows = [{"prompt": prompt, "answer": golds[0]}, {"prompt": "Other"}]
    return len(TextTask(rows, [anything], held_out=[{"prompt": held, "answer": golds[1]}]).rows) < 2


@pytest.mark.parametrize(
    ("one", "other"),
    [
        ("What is 1+1", " What  is\n1 + 1 "),
        ("What is 1+1", "What is 1+1?"),
        ("What is 1+1", "What is 1+1 Think step by step."),
        ("What is 1+1?", "Question: What is 1+1?\nAnswer:"),
        ("What is 1+1?", "<|im_start|>user\nWhat is 1+1?<|im_end|>"),
        ("What is 1+1?", 'Answer "What is 1+1?" in words.'),
        ("2 + 3", "Compute this.\n\n2 + 3"),
        ("Who wrote Hamlet?", [SYSTEM, user("Who wrote Hamlet?"), bot("It was")]),
        ("Who wrote Hamlet?", [system("Answer this: Who wrote Hamlet?"), user("Go.")]),
        ("Who wrote Hamlet?", [user("Who wrote Hamlet?"), bot("Will."), user("Sure?")]),
        ("What is $2x?$", r"What is $2x?$ Enclose it in \boxed{}."),
        (LONG[:-1], LONG[:-1] + r" Enclose it in \boxed{}."),
        (LONG, f"please solve {LONG} and be quick"),
        ("一加一等于几\uff1f", "请回答\uff1a一加一等于几\uff1f请写出过程。"),
    ],
)
def test_the_same_question_in_other_words_around_it(one, other):
    assert is_dropped(one, other)
    assert is_dropped(other, one)


@pytest.mark.parametrize(
    ("one", "other"),
    [
        ("What is 1+1", "What is 1+12"),
        ("What is 1+1", "What is 1+1.5"),
        ("What is 1+1", "What is 1+1 + 5"),
        ("What is 1+1", "What is 1+1 squared?"),
        ("2 + 3", "12 + 3"),
        ("2 + 3", "1 - 2 + 3"),
        ("Sort 1 23", "Sort 12 3"),
        ("7", "Is this prime? 7"),
        ("Why?", "The sky is blue. Why?"),
        ("Hi", "Hi. Write me a poem."),
        ("Solve for x.", "2x = 4. Solve for x."),
        ("Write a poem", "Write a poem about the sea."),
        ("Name the capital of Guinea", "Name the capital of Guinea Bissau"),
        ([SYSTEM, user("A")], [SYSTEM, user("B")]),
    ],
)
def test_other_questions_that_look_alike(one, other):
    assert not is_dropped(one, other)
    assert not is_dropped(other, one)


def test_gold_answers_settle_a_doubt():
    assert is_dropped("What is 2 + 3?", "2 + 3", ("5.0", "5"))
    assert not is_dropped("Let x be 5. What is x + 1?", "What is x + 1?", ("6", "x + 1"))
    assert is_dropped(f"{LONG} Box it.", LONG, ("20 crates", "20"))


def test_a_stock_phrase_or_a_template_does_not_make_questions_the_same():
    rows = [{"prompt": f"Think of a {'very ' * i}big cat. What is it like?"} for i in range(30)]
    assert len(TextTask(rows, [anything], held_out=[{"prompt": "What is it like?"}]).rows) == 30
    rows = [{"prompt": f"Take {a} pens. Add {b} more."} for a in range(4) for b in range(30)]
    assert len(TextTask(rows[5:], [anything], held_out=rows[:5]).rows) == 115


INSTRUCTIONS = [
    "{}",
    "{} Think step by step, and put the answer after ####.",
    "Solve the problem below. Be careful.\n\n{}\n\nRemember to box the answer.",
    "Question: {}\nAnswer in at most 20 words:",
]
FORMS = [
    "What is {a} + {b}?",
    "{a} + {b}",
    "A shelf holds {a} jars.  Mia adds {b} more.\nHow many jars are there?",
    "Name a word with {a} letters that is worth {b} points",
]


def written_anyhow(rng, questions, kind):
    """One file's rows. `number` is the test's own record of the question, and nothing reads it."""
    instruction, layout = rng.choice(INSTRUCTIONS), rng.choice(["prompt", "question", "messages"])
    rows = []
    for number, (text, gold) in questions:
        text = instruction.format(rng.choice([text, " ".join(text.split()), f" {text}\n"]))
        row = {"prompt" if layout == "prompt" else "question": text}
        if layout == "messages":
            row = {"prompt": [system(rng.choice(["Be brief.", "Be kind."])), user(text)]}
        targets = {
            "answer": {"answer": gold},
            "sft": {"completion": f"It is {rng.random()}"},
            "pairs": {"chosen": f"Good {rng.random()}", "rejected": "Bad"},
        }
        rows.append(row | targets[kind] | {"number": number})
    return rows


@pytest.mark.parametrize("seed", range(24))
def test_no_held_out_question_is_trained_on_and_no_other_is_lost(save, seed):
    rng, kind = random.Random(seed), ["answer", "sft", "pairs"][seed % 3]
    numbers = rng.sample([(a, b) for a in (1, 2, 11, 12, 21) for b in (1, 3, 12, 13, 31, 113)], 30)
    questions = [*enumerate((rng.choice(FORMS).format(a=a, b=b), a + b) for a, b in numbers)]
    files = [written_anyhow(rng, rng.sample(questions, n), kind) for n in (20, 20, 10)]
    paths = [save(rows, f"{i}.jsonl") for i, rows in enumerate(files)]

    def asked(rows):
        return {row["number"] for row in rows}

    available, held = asked(files[0] + files[1]), asked(files[2])
    loaded = [data.load(paths[:2]).rows, data.load(paths[2]).rows]
    for task in (
        tasks.from_file(paths[:2], held_out=paths[2]),
        TextTask(loaded[0], held_out=loaded[1]),
        dataclasses.replace(tasks.from_file(paths[:2]), held_out=loaded[1]),
    ):
        assert (asked(task.rows), asked(task.held_out)) == (available - held, held)
    task = tasks.from_file(paths, held_out=7)
    assert len(asked(task.held_out)) == 7
    assert asked(task.rows) == (available | held) - asked(task.held_out)


def test_the_held_out_questions_are_those_with_the_smallest_hashes(save):
    texts = [f"Q{i}" for i in range(40)]
    task = tasks.from_file(save([{"question": x, "answer": 1} for x in texts]), held_out=9)
    texts.sort(key=lambda x: hashlib.sha256(json.dumps([x]).encode()).hexdigest())
    assert {row["prompt"] for row in task.held_out} == set(texts[:9])


def test_a_split_is_held_out_and_the_rows_that_leave_are_counted_once(save):
    rows = [{"question": f"Q{i}", "answer": i} for i in range(6)]
    folder = save(rows[:5], "set/train.jsonl").parent
    save(rows[3:], "set/test.jsonl")
    task = for_held_out(tasks.from_file(folder, held_out_split="test"))
    assert pick(task.rows, "prompt") == [("Q0",), ("Q1",), ("Q2",)]
    assert task.notes.count("Dropped 2 training rows with a held-out question (row 4, 5).") == 1


def test_a_task_with_nothing_left_to_train_on_is_refused(save):
    rows = [{"prompt": f"Q{i}", "answer": "1"} for i in range(3)]
    with pytest.raises(InputError, match="nothing to train on"):
        tasks.from_file(save(rows), held_out=save(rows))
    with pytest.raises(InputError, match="nothing to train on"):
        dataclasses.replace(TextTask(rows), held_out=rows)
    for stored in ({}, {"data": "another"}):
        with pytest.raises(InputError, match="nothing to train on"):
            earlier_rows.restored(TextTask(rows, held_out=rows, resuming=True), stored, Progress())


@pytest.mark.parametrize(
    "text", ["The answer is {}", r"So \boxed{{{}}} it is", "<answer>{}</answer>", "{}", "{} pens."]
)
def test_a_prefill_that_gives_the_gold_answer_is_refused(save, text):
    rows = [
        {"prompt": [user(f"Twice {i}?"), bot(text.format(2 * i))], "answer": 2 * i} for i in (3, 4)
    ]
    with pytest.raises(InputError, match=r"row 1 ends with an assistant's turn \(turn 2\)"):
        tasks.from_file(save(rows))
    with pytest.raises(InputError, match="gives the gold answer '6'"):
        TextTask([{"prompt": "Q", "answer": "1"}], held_out=rows)
    resumed = TextTask(rows, resuming=True)
    assert earlier_rows.restored(resumed, digest(rows, []), Progress(False)).rows == rows


@pytest.mark.parametrize("text", ["The answer is", "Step 1", "1.", "Take {0} and", "Not {0}{0}"])
def test_other_prefills_stay(text):
    rows = [{"prompt": [user(f"{i} + 0?"), bot(text.format(i))], "answer": i} for i in (1, 2, 3)]
    assert TextTask(rows).rows == rows


def digest(rows, held_out):
    """The hash of its rows that a run folder records."""
    text = "".join(json.dumps(row, sort_keys=True) for row in (*rows, {}, *held_out))
    return {"data": hashlib.sha256(text.encode()).hexdigest()[:16]}


def test_a_stored_run_gets_its_rows_back_even_if_a_new_one_is_refused(save, capsys):
    rows = [{"prompt": f"Q{i}", "answer": "1"} for i in range(3)]
    copies = save([row | {"id": k} for k in range(2) for row in rows], "copies.jsonl")
    firsts = [row | {"id": 0} for row in rows]
    one, other = save(rows, "a.jsonl"), save([{"prompt": "R", "answer": "1", "n": "x"}], "b.jsonl")
    mixed = [*rows, {"prompt": "R", "answer": "1", "n": "x"}]
    for task, before, said in [
        (TextTask(rows, held_out=rows[1:]), (rows, rows[1:]), "questions of 2 of its"),
        (tasks.from_file(one, held_out=one, resuming=True), (rows, rows), "questions of 3 of its"),
        (tasks.from_file(copies, [lambda id: 0]), (firsts, []), "no held-out question"),
        (TextTask(data.load(copies).rows), (firsts, []), "no held-out question"),
        (tasks.from_file([one, other], where="n=x", resuming=True), (mixed, []), "4 to train on"),
    ]:
        found = earlier_rows.restored(task, digest(*before), Progress())
        assert for_held_out(found).describe()["data"] == digest(*before)["data"]
        assert capsys.readouterr().err.count(said) == 1
    task = TextTask(rows, held_out=rows[1:])
    for stored in ({}, task.describe(), digest(rows[:2], rows[1:])):
        assert earlier_rows.restored(task, stored, Progress()) is task
    assert not capsys.readouterr().err


@pytest.mark.parametrize(
    "trained", ["Solve this. What is {} + 3?", "what is {} + 3?", "WHAT IS {} + 3? Be brief."]
)
def test_one_held_out_question_is_found_under_another_instruction_or_case(trained):
    rows = [{"prompt": trained.format(i), "answer": str(i + 3)} for i in range(5)]
    held_out = [{"prompt": "What is 2 + 3? Think step by step.", "answer": "5"}]
    kept = tasks.TextTask(rows, held_out=held_out).rows
    assert [row["answer"] for row in kept] == ["3", "4", "6", "7"]


def test_fixed_questions_about_the_facts_in_system_messages_are_different_problems():
    def rows(numbers):
        return [
            {
                "prompt": [
                    {"role": "system", "content": f"x is {x}."},
                    user(f"Does {n} divide x?"),
                ],
                "answer": "no" if x % n else "yes",
            }
            for x in numbers
            for n in (2, 3)
        ]

    task = tasks.TextTask(rows(range(20)), held_out=rows(range(18, 24)))
    assert list(task.rows) == rows(range(18))
