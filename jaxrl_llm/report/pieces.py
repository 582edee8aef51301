"""Cut a response's text into the part that each token wrote."""

from collections.abc import Callable, Sequence

_UNDECODED = "\ufffd"  # what a tokenizer writes for bytes that are not a whole character
_MOST_PENDING = 16


def _added(before: str, after: str) -> str:
    """What `after` adds to `before`, which may end in a character that `after` completes."""
    return after[len(before if after.startswith(before) else before.rstrip(_UNDECODED)) :]


def pieces(decode: Callable[[list[int]], str], ids: Sequence[int]) -> list[str]:
    """A string for each of `ids`. Together they are `decode(ids)`.

    A token cannot be decoded alone: it may hold part of a character, and a tokenizer may drop the
    space that starts a text. So each is decoded after the few before it, and gets what it adds. A
    character goes to the token that completes it, which leaves the others with "".
    """
    ids = [int(id) for id in ids]
    text, found = decode(ids), []
    seen: dict[int, str] = {}  # what an id has written before, which saves most of the decoding
    context: list[int] = []  # tokens that end at `start` in the text
    pending: list[int] = []  # the tokens since, which have written up to `end`
    start = end = 0
    for id in ids:
        pending.append(id)
        if pending == [id] and id in seen and text.startswith(seen[id], start):
            added = seen[id]
        else:
            added = _added(decode(context), decode(context + pending))
        if added and text.startswith(_UNDECODED, start) and not added.startswith(_UNDECODED):
            added = _UNDECODED  # SentencePiece gives up on each byte of a run that has a bad one
        right = added
        while not text.startswith(right, start):
            right = right[:-1]
        found.append(text[end : start + len(right)])
        end += len(found[-1])
        if added and right == added:
            if context and pending == [id] and _UNDECODED not in added:
                seen[id] = added
            context, pending, start = pending, [], end
        elif len(pending) == _MOST_PENDING:
            if added:
                context, pending, start = pending, [], end
            else:  # tokens that write nothing, such as padding
                pending.pop()
    if found:
        found[-1] += text[end:]
    return found
