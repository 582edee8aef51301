"""Short ways to write the rows of a data set."""

import json

SYSTEM = {"role": "system", "content": "S"}


def user(text):
    return {"role": "user", "content": text}


def bot(text):
    return {"role": "assistant", "content": text}


def turn(speaker, text):
    return {"from": speaker, "value": text}


def anything(completions):
    return [0.0] * len(completions)


def lines(rows):
    return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)


def pick(rows, *names):
    return [tuple(row.get(name) for name in names) for row in rows]
