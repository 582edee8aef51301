def checksum(completions):
    return [sum(map(ord, str(text))) % 7 / 6 for text in completions]


def first(completions, kind):
    return [x if k == "a" else None for x, k in zip(checksum(completions), kind, strict=True)]


def second(completions, kind):
    return [x if k == "b" else None for x, k in zip(checksum(completions), kind, strict=True)]
