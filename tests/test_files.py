import json

import pytest

from jaxrl_llm import InputError, tasks

ROWS = [
    {"question": "Café\u2028bill?", "answer": "2,000 + 125 = <<2000+125=2125>>2125\n#### 2,125"},
    {"question": "Change?", "answer": "#### -3"},
]
CLEAN = "\n".join(json.dumps(row, ensure_ascii=False) for row in ROWS)


def read(tmp_path, content, **options):
    path = tmp_path / "data.jsonl"
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return tasks.from_file(path, **options)


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        "\ufeff" + CLEAN,
        CLEAN.replace("}\n", "}\r\n") + "\r\n",
        "\n" + CLEAN.replace("}\n", "}\n  \n") + "\n\n",
        CLEAN.replace('"question"', '"Question "').replace('"answer"', '"ANSWER"'),
    ],
    ids=["clean", "byte-order-mark", "crlf", "blank-lines", "letter-case"],
)
def test_gsm8k_as_people_save_it(tmp_path, content):
    task = read(tmp_path, content)
    assert task.chat
    assert [(row["prompt"], row["answer"]) for row in task.rows] == [
        ("Café\u2028bill?", "2125"),
        ("Change?", "-3"),
    ]
    assert task.rows[0]["solution"] == ROWS[0]["answer"]


def test_a_prompt_column_is_plain_text_and_needs_no_answer(tmp_path):
    task = read(tmp_path, '{"prompt": "Once", "topic": "cats"}', rewards=[lambda topic: [0]])
    assert not task.chat
    assert task.rows == [{"prompt": "Once", "topic": "cats"}]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "is empty"),
        (CLEAN + '\n{"question": "cut', "line 3, column 14"),
        (json.dumps(ROWS), "line 1: Each line must be one JSON object"),
        ('{"text": "a", "label": 1}', "no prompt column: it has text, label"),
        (CLEAN + '\n{"answer": "1"}', "line 3: question is missing"),
        ('{"prompt": " ", "answer": 1}', "line 1: prompt is empty"),
        ('{"prompt": [{"from": "human"}], "answer": 1}', "line 1: prompt must be text or"),
        ('{"prompt": "a"}', "math needs answer.*--reward"),
        ('{"prompt": "a", "answer": ""}', "math needs answer"),
        ('{"prompt": "a", "Prompt": "b", "answer": 1}', "line 1 has prompt twice"),
        (CLEAN.encode("utf-16"), "not UTF-8"),
    ],
)
def test_a_bad_file_names_the_place_and_the_cause(tmp_path, content, message):
    with pytest.raises(InputError, match=message):
        read(tmp_path, content)
