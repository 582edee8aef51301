"""What the benchmark's jobs read: natural prompts, files of data, and a model that calls tools."""

import csv
import importlib.metadata
import itertools
import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

Row = dict[str, Any]
CALL = '<tool_call>\n{"name": "add", "arguments": {"a": 40, "b": 2}}\n</tool_call>'
_PASSAGES = [
    "The town library will close for repairs on 3 March. Its roof has leaked since the autumn, and "
    "the heating failed in January. Books may be returned at the post office until it reopens.",
    "Honey bees tell each other where flowers are by dancing. The angle of the dance shows the "
    "direction from the sun, and its length shows the distance. Other bees then fly there.",
    "Our order of twelve chairs arrived on Monday, but two had broken legs and one was the wrong "
    "colour. We phoned twice and nobody answered. We would like them replaced before Friday.",
    "Steam engines first pumped water out of mines. Later engines burned less coal and could turn "
    "wheels, so factories no longer had to stand beside rivers, and railways soon followed.",
]
_KINDS = {
    "{} Think step by step.": [
        "A train travels 180 km in 2 hours and then 120 km in 3 hours. What is its average speed?",
        "Pens cost $3 and books cost $7. Mia buys 4 pens and 5 books. What is her change from $50?",
        "A garden is 12 m long and 8 m wide. A fence costs $6 a metre. What does fencing it cost?",
        "Tom is three times as old as his son. In 10 years he will be twice as old. How old is he?",
    ],
    "Write a short story about {}.": ["a lighthouse", "a lost key", "two rival bakers", "a robot"],
    "Write a Python function that {}.": [
        *("merges two sorted lists", "counts the words in a file"),
        *("checks whether a number is prime", "flattens a nested dictionary"),
    ],
    "Summarise this text.\n\n{}": _PASSAGES,
    "Explain {}.": ["why the sky is blue", "how vaccines work", "inflation", "the water cycle"],
    "Give me five tips for {}.": ["sleeping well", "a job interview", "saving money", "camping"],
    "Rewrite this in a more formal style.\n\n{}": _PASSAGES,
    "Write an email to {}.": [
        *("ask a landlord to fix a tap", "thank a teacher"),
        *("move a meeting to next week", "invite neighbours to a party"),
    ],
}
QUESTIONS = [kind.format(topics[i]) for i in range(4) for kind, topics in _KINDS.items()]
"""Eight kinds in turn. In some the reply repeats much of the prompt, and in others none of it."""
CONVERSATION = [
    "I have three days in Rome next spring. What should I see?",
    "Which of those would suit a child of six, and why?",
    "Put that plan into a short list that I can send to my sister.",
    "Something else now: how do I read a CSV file in Python?",
]


def said(role: str, text: str) -> list[dict[str, str]]:
    return [{"role": role, "content": text}]


def repeated(problems: Sequence[Row], count: int) -> list[Row]:
    """So many worked problems. Those that have to be used again get a number, to stay distinct."""
    rows, size = [], len(problems)
    solutions = [re.sub("<<.*?>>", "", x["solution"]) for x in problems]  # less GSM8K's notes
    for i, row in zip(range(count), itertools.cycle(problems)):
        prompt = row["prompt"] if i < size else f"Problem {i}. {row['prompt']}"
        right, wrong = solutions[i % size], solutions[(i + 1 + i // size % (size - 1)) % size]
        rows.append({"prompt": prompt, "answer": row["answer"], "right": right, "wrong": wrong})
    return rows


def in_layout(layout: str, number: int, row: Row) -> Row:
    """One of `repeated`'s rows as a job's data has it."""
    prompt, right, wrong = row["prompt"], row["right"], row["wrong"]
    match layout:
        case "questions":
            return {"question": prompt, "answer": row["answer"]}
        case "conversations":
            return {"messages": said("user", prompt) + said("assistant", right)}
        case "pairs":
            sides = {"chosen": said("assistant", right), "rejected": said("assistant", wrong)}
            return {"prompt": said("user", prompt), **sides}
        case "sft":
            return {"prompt": prompt, "completion": right}
        case "dpo":
            return {"prompt": prompt, "chosen": right, "rejected": wrong}
        case "eval":
            return {"prompt": prompt, "answer": row["answer"]}
        case "grade":
            completion = wrong if number % 2 else right
            return {"prompt": prompt, "answer": row["answer"], "completion": completion}
    raise ValueError(f"There is no layout {layout}.")


def write_rows(rows: list[Row], file: Path) -> None:
    if file.suffix == ".parquet":
        import pyarrow.parquet

        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), file)
    elif file.suffix == ".csv":
        with file.open("w", encoding="utf-8", newline="") as opened:
            csv.writer(opened).writerows([list(rows[0]), *(x.values() for x in rows)])
    else:
        file.write_text("".join(json.dumps(x) + "\n" for x in rows))


def write_caller(model: Path, turn_tokens: int, folder: Path) -> None:
    """Write a model of `model`'s size whose every turn is some random words, a call and a stop.

    No small model calls tools reliably. This one has Qwen2.5's chat template, from TRL. Its layers
    add almost nothing, so each token follows from the one before it alone.
    """
    import torch
    import transformers

    tokenizer: Any = transformers.AutoTokenizer.from_pretrained(model)
    template = "trl/chat_templates/qwen2_5.jinja"
    file = importlib.metadata.distribution("trl").locate_file(template)
    tokenizer.chat_template = file.read_text()
    words = [[f"(word {i}{side})" for side in "ab"] for i in range(turn_tokens - 2)]
    tokenizer.add_tokens([CALL, *(word for pair in words for word in pair)])
    sizes = {"vocab_size": len(tokenizer), "tie_word_embeddings": False, "pad_token_id": None}
    config = transformers.AutoConfig.from_pretrained(model, initializer_range=1e-3, **sizes)
    config.hidden_size = max(config.hidden_size, 2 * turn_tokens)  # a feature for each place
    torch.manual_seed(0)
    network = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32)
    embedding, head = network.get_input_embeddings().weight, network.lm_head.weight
    chain = [["\n"], *words, [CALL], ["<|im_end|>"]]
    chain = [[tokenizer.encode(x, add_special_tokens=False)[0] for x in each] for each in chain]
    with torch.no_grad():
        for place, ids in enumerate(chain):
            embedding[ids, place], head[chain[(place + 1) % len(chain)], place] = 10, 1.5
    network.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
