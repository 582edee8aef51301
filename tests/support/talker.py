"""A tiny model that says whole tool calls and short words at random, under real chat templates."""

import importlib.metadata

import tiny

CALL = '<tool_call>\n{"name": "add", "arguments": {"a": 40, "b": 2}}\n</tool_call>'
PHRASES = {CALL: 2.0, "<tool_call>{}</tool_call>": 0.5, "<|im_end|>": 3.0, "a": 1, "b": 1, "7": 1}


def template(name):
    """A model's own chat template, as TRL ships it."""
    path = f"trl/chat_templates/{name}.jinja"
    return importlib.metadata.distribution("trl").locate_file(path).read_text()


def save(folder, name="qwen2_5", phrases=PHRASES, kind="qwen2", **sizes):
    """Each phrase is one token, which is drawn with about its weight, as the context sways it."""
    import numpy as np
    import torch
    import transformers

    tiny.save_tokenizer(folder, template=template(name))
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    tokenizer.add_tokens([x for x in phrases if len(x) > 1 and x not in tiny.SPECIAL])
    tokenizer.save_pretrained(folder)
    model = tiny.save_model(
        folder, kind, tie_word_embeddings=False, initializer_range=0.05, **sizes
    )
    with torch.no_grad():  # the first feature is the same for every token, and so acts as a bias
        model.model.embed_tokens.weight[:, 0], model.model.norm.weight[0] = 4, 1
        model.lm_head.weight[:, 0] = -2
        model.lm_head.weight[:, 1:] *= 4
        for phrase, weight in phrases.items():
            model.lm_head.weight[tokenizer.convert_tokens_to_ids(phrase), 0] = (
                1 + np.log(weight) / 5
            )
    model.save_pretrained(folder)
    return folder
