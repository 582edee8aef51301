"""Texts that are encoded together, after only the end of their prompts, keep transformers' ids."""

import json

import pytest
import tokenizers
from hypothesis import example, given, settings
from hypothesis import strategies as st
from tokenizers import AddedToken, normalizers, pre_tokenizers, processors
from transformers import PreTrainedTokenizerFast

from jaxrl_llm import InputError, policies, tasks
from jaxrl_llm.tasks.given import Given
from jaxrl_llm.text.tokenizer import Piece, Tokenizer

ADDED = [
    *(AddedToken(x, normalized=False) for x in ("<s>", "</s>", "<t>", "<t>b", "a<u>", "<u>")),
    AddedToken("[I]", normalized=False, lstrip=True, rstrip=True),
    AddedToken("[N]", normalized=True),
    AddedToken("bb", normalized=False, single_word=True),
]
WORDS = st.sampled_from([*(x.content for x in ADDED), "a", "b", " ", "\n", "<", ">"])
TEXTS = st.lists(WORDS, max_size=6).map("".join)
PIECES = st.builds(Piece, TEXTS, st.booleans(), st.none() | TEXTS)


@pytest.fixture(scope="module", params=["bytes", "first", "prepend"])
def both(request, tmp_path_factory):
    """Ours and transformers', for a tokenizer that adds a BOS and whose file asks for padding."""
    inner = tokenizers.Tokenizer(tokenizers.models.BPE())
    if request.param == "bytes":
        inner.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    elif request.param == "first":
        inner.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    else:
        inner.normalizer = normalizers.Prepend("_")
    trainer = tokenizers.trainers.BpeTrainer(vocab_size=40, show_progress=False)
    inner.train_from_iterator(["ab ab  ba\n\naab <a> [N] a\nb"], trainer)
    inner.add_special_tokens(ADDED)
    bos = [("<s>", inner.token_to_id("<s>"))]
    inner.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=bos)
    inner.enable_padding(length=50)
    inner.enable_truncation(4)
    folder = tmp_path_factory.mktemp("tokenizer")
    inner.save(str(folder / "tokenizer.json"))
    template = "".join(x.content for x in ADDED) + "{{ messages[-1].content }}</s>"
    config = {"bos_token": "<s>", "eos_token": "</s>", "chat_template": template}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    return Tokenizer(folder), PreTrainedTokenizerFast.from_pretrained(folder)


@st.composite
def with_one_start(draw):
    shared, ends = draw(TEXTS) + draw(TEXTS), draw(st.lists(TEXTS, min_size=2, max_size=4))
    return [Piece(shared + end) for end in ends]


@settings(max_examples=300)
@given(st.lists(PIECES, max_size=20) | with_one_start())
@example([Piece("a [I] a"), Piece("a [I] b")])
@example([Piece("a</s>a"), Piece("a</s> b")])
@example([Piece("ab", False, "a<u>"), Piece(" a", False, "a[N]"), Piece("a", False, "abb")])
def test_each_piece_has_the_ids_that_follow_its_whole_start(both, pieces):
    ours, theirs = both

    def ids(text, raw):
        return theirs.encode(text, add_special_tokens=raw and not text.startswith("<s>"))

    def slowly(text, raw, start):
        if start is None:
            return ids(text, raw)
        before, whole = ids(start, raw), ids(start + text, raw)
        return whole[len(before) :] if whole[: len(before)] == before else ids(text, False)

    assert [*ours.each_ids(pieces)] == [slowly(*x) for x in pieces]


@pytest.mark.parametrize("column", ["prompt", "completion"])
def test_a_token_that_the_model_lacks_is_blamed_on_its_own_row(model_folder, on_host, column):
    policy = policies.language_model(model_folder, max_new_tokens=8)
    (last,) = policy.tokenizer.ids("<s>")
    on_host(policy.tokenizer, "size", last)
    rows = [{"prompt": f"x{i}", "completion": "y"} for i in range(700)]
    rows[600][column] = "<s>"
    with pytest.raises(InputError, match="Row 601: A text holds '<s>'"):
        Given(tasks.TextTask(rows), rows, policy, paired=False)
