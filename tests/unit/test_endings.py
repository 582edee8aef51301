"""What ends a response, and what is left of its text."""

import json

import pytest
import tiny
from transformers import AutoTokenizer

from jaxrl_llm.models.tokenizer import Tokenizer

ASK = [{"role": "user", "content": "hi"}]
END_OF_TEXT, START, END = 257, 258, 259


def template(end, start="<|im_start|>", last=""):
    return (
        f"{{% for m in messages %}}{start}{{{{ m.role }}}}:{{{{ m.content }}}}{end}{{% endfor %}}"
        f"{{% if add_generation_prompt %}}{start}assistant:{{% else %}}{last}{{% endif %}}"
    )


def save_base_tokenizer(folder, chat_template=tiny.TEMPLATE, tags=()):
    """As in a base Qwen, the only listed stop token is <|endoftext|>."""
    tiny.save_tokenizer(folder, template=chat_template)
    inner = AutoTokenizer.from_pretrained(folder, eos_token="<|endoftext|>", pad_token="<s>")
    inner.add_tokens(list(tags), special_tokens=True)
    inner.save_pretrained(folder)
    return inner


@pytest.mark.parametrize(
    ("chat_template", "stop_ids", "strings", "target"),
    [
        (tiny.TEMPLATE, (END_OF_TEXT, END), (), "4<|im_end|>"),
        (template(" <|im_end|> \n"), (END_OF_TEXT, END), (), "4 <|im_end|>"),
        (template("<|im_end|>\n", last="<|endoftext|>"), (END_OF_TEXT, END), (), "4<|im_end|>"),
        (template("<|im_end|>", last="<|im_start|>x"), (END_OF_TEXT, END), (), "4<|im_end|>"),
        (template(""), (END_OF_TEXT, START), (), "4<|im_start|>"),
        (template("[END]\n", start=""), (END_OF_TEXT,), ("[END]",), "4[END]<|endoftext|>"),
        (template("\n\n", start=""), (END_OF_TEXT,), ("\n\nuser:",), "4<|endoftext|>"),
    ],
)
def test_the_end_of_a_turn_stops_a_response_and_ends_a_target(
    tmp_path, chat_template, stop_ids, strings, target
):
    inner = save_base_tokenizer(tmp_path, chat_template)
    tokenizer = Tokenizer(tmp_path)
    assert (tokenizer.stop_ids, tokenizer.endings.strings) == (stop_ids, strings)
    for response in ("4", target, f"{target}\n"):
        ids = tokenizer.encode_response(ASK, response)
        assert inner.decode(ids) == target
        assert [i for i in ids if i in stop_ids] == ids[-1:]
    assert tokenizer.decode(ids).strip() == "4"
    assert inner.decode(tokenizer.encode_response("hi", "4")) == "4<|endoftext|>"


def test_a_template_that_refuses_replies_adds_no_stop(tmp_path):
    save_base_tokenizer(tmp_path, "{{ raise_exception('no') }}")
    (tmp_path / "generation_config.json").write_text(json.dumps({"eos_token_id": [3]}))
    assert Tokenizer(tmp_path).stop_ids == (3, END_OF_TEXT)


def test_only_stop_and_padding_tokens_are_stripped(tmp_path):
    inner = save_base_tokenizer(tmp_path, tags=["<answer>", "</answer>"])
    ids = inner.encode("<answer>4 .</answer><s><|im_start|><|im_end|>")
    assert Tokenizer(tmp_path).decode(ids) == "<answer>4 .</answer><|im_start|>"


def test_a_template_that_prints_the_date_always_prints_the_same_one(tmp_path):
    dated = (
        "{% if date_string is not defined %}{% set date_string = strftime_now('%d %b %Y') %}"
        "{% endif %}{{ date_string }} {{ strftime_now('%H:%M') }}"
    )
    inner = save_base_tokenizer(tmp_path, dated + tiny.TEMPLATE)
    assert inner.decode(Tokenizer(tmp_path).encode(ASK)).startswith("26 Jul 2024 00:00<|im_start|>")


def test_stop_strings_cut_a_response_and_leave_a_prompt_alone(tmp_path):
    inner = save_base_tokenizer(tmp_path)
    tokenizer = Tokenizer(tmp_path, stop=["\n", "Q:"])
    assert tokenizer.decode(inner.encode("4 Q: 5\n")) == "4 "
    assert tokenizer.last_tag(ASK, inner.encode("Q:\n<think>\n")) == "<think>"
