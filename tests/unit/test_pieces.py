"""Each token's part of a text, against decoding every prefix."""

import itertools
import random

import pytest
from tokenizers import Tokenizer, decoders, models

from jaxrl_llm.report.pieces import pieces

WORDS = ["▁", "▁a", "b", "▁▁", "▁cat"]


@pytest.fixture(scope="module")
def sentencepiece():
    """Llama 2's decoder: it falls back on bytes, and drops the space that starts a text."""
    symbols = [f"<0x{byte:02X}>" for byte in range(256)] + WORDS
    tokenizer = Tokenizer(models.BPE({x: i for i, x in enumerate(symbols)}, []))
    steps = decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()
    tokenizer.decoder = decoders.Sequence([*steps, decoders.Strip(" ", 1, 0)])
    return tokenizer.decode


def test_spaces_are_kept_and_a_character_goes_to_its_last_byte(sentencepiece):
    draw = random.Random(0)
    for _ in range(300):
        ids, wanted = [], []
        for part in draw.choices([*WORDS, *"é猫😀\n"], k=draw.randint(1, 20)):
            own = [256 + WORDS.index(part)] if part in WORDS else list(part.encode())
            ids += own
            wanted += [""] * (len(own) - 1) + [part.replace("▁", " ")]
        wanted[0] = wanted[0].removeprefix(" ")
        assert pieces(sentencepiece, ids) == wanted


def test_words_keep_their_place_among_bytes_that_are_no_text(sentencepiece):
    draw = random.Random(0)
    for _ in range(300):
        ids = [260 if draw.random() < 0.3 else draw.randrange(33, 256) for _ in range(40)]
        found = pieces(sentencepiece, ids)
        assert "".join(found) == sentencepiece(ids)
        assert all(x.strip() == "cat" for x, id in zip(found, ids, strict=True) if id == 260)


@pytest.mark.parametrize("seed", range(40))
def test_tokens_may_be_cut_anywhere_in_a_character(seed):
    draw = random.Random(seed)
    data = "".join(draw.choices("é猫😀 a", k=80)).encode() if seed % 2 else draw.randbytes(150)
    cuts = sorted({0, len(data), *draw.sample(range(len(data)), len(data) // 3)})
    tokens = [data[start:end] for start, end in itertools.pairwise(cuts)]

    def decode(ids):
        return b"".join(tokens[i] for i in ids).decode(errors="replace")

    found, text = pieces(decode, range(len(tokens))), data.decode(errors="replace")
    for count in range(len(tokens) + 1):
        written = decode(range(count))  # which may end in a character that is not yet whole
        assert "".join(found[:count]) == (written if text.startswith(written) else written[:-1])


@pytest.mark.parametrize("middle", [b"", b"\xff", b"\x8c\xab\xe7", b"ab"])
def test_the_work_is_linear_even_if_no_token_ends_a_character(middle):
    tokens, read = [b"\xe7", middle, b"\x8c\xab!"], []

    def decode(ids):
        read.append(len(ids))
        return b"".join(tokens[i] for i in ids).decode(errors="replace")

    ids = [0, *[1] * 5000, 2]
    found = pieces(decode, ids)
    assert sum(read) < 50 * len(ids)
    assert "".join(found) == decode(ids)
    assert max(map(len, found)) <= 3
    assert pieces(decode, []) == []
