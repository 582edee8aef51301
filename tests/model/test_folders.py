"""A folder gives the weights that transformers gives, or is refused."""

import json
import shutil

import huggingface_hub
import jax
import numpy as np
import peft
import pytest
import tiny
import torch
import transformers
from safetensors.numpy import load_file, save_file
from tiny import assert_close

from jaxrl_llm import InputError, policies, tasks, train
from jaxrl_llm.models import Decoder
from jaxrl_llm.policies import running

IDS = np.random.default_rng(0).integers(0, 256, (2, 12))
SINGLE, INDEX = "model.safetensors", "model.safetensors.index.json"
EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"


@jax.jit
def ours(policy):
    return Decoder(policy.config).apply(running.network(policy).variables, IDS)


def load(folder):
    """With nothing in its static fields that differs by folder, so that `ours` compiles once."""
    return policies.language_model(folder).replace(tokenizer=None, name="", base_name="")


@torch.no_grad()
def logits(model):
    return model.eval()(torch.tensor(IDS)).logits.numpy()


def theirs(folder):
    return logits(transformers.AutoModelForCausalLM.from_pretrained(folder))


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def save_base(folder, **changes):
    model = tiny.save_model(folder, "qwen2", **changes)
    tiny.save_tokenizer(folder)
    return model


def save_adapter(folder, base, **options):
    """Save an adapter in which everything that trains has moved, and return PEFT's logits."""
    model = transformers.AutoModelForCausalLM.from_pretrained(base)
    model = peft.get_peft_model(model, peft.LoraConfig(**{"r": 2, "lora_alpha": 3} | options))
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data += 0.2 * torch.randn_like(parameter)
    model.save_pretrained(folder)
    return logits(model)


@pytest.fixture(scope="module")
def untied(tmp_path_factory):
    save_base(folder := tmp_path_factory.mktemp("untied"), tie_word_embeddings=False)
    return folder


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"target_modules": "all-linear", "use_rslora": True, "lora_dropout": 0.5},
        {"target_modules": ["k_proj", "down_proj"]},
        {"rank_pattern": {"1.self_attn.q_proj": 5}, "alpha_pattern": {"v_proj": 7}},
        {"target_modules": ["up_proj"], "layers_to_transform": 0},
        {"target_modules": r".*\.[qo]_proj", "exclude_modules": ["0.self_attn.o_proj"]},
        {"modules_to_save": ["embed_tokens", "lm_head", "input_layernorm"]},
        {"target_modules": ["embed_tokens", "lm_head"]},
        {"bias": "all"},
        {"bias": "lora_only"},
    ],
    ids=str,
)
def test_an_adapter_alone_loads_on_its_base(untied, tmp_path, options):
    wanted = save_adapter(tmp_path, untied, **options)
    assert np.abs(wanted - theirs(untied)).max() > 0.1
    assert_close(theirs(tmp_path), wanted, 2e-4)
    assert_close(ours(load(tmp_path)), wanted, 2e-4)


def test_an_adapter_beside_weights_is_applied_and_its_export_holds_nothing_stale(tmp_path):
    save_base(folder := tmp_path / "model")
    wanted = save_adapter(folder, folder)
    edit_json(folder / "adapter_config.json", base_model_name_or_path="not/this")
    (folder / SINGLE).rename(folder / "own.safetensors")
    edit_json(folder / "config.json", transformers_weights="own.safetensors")
    for stale in ("trainer_state.json", "pytorch_model.bin.index.json"):
        (folder / stale).write_text("{}")
    assert_close(ours(load(folder)), wanted, 2e-4)
    policy = policies.language_model(folder, lora_rank=2)
    policy.export(tmp_path / "out")
    assert_close(theirs(tmp_path / "out"), wanted, 2e-4)
    assert {file.name for file in (tmp_path / "out").iterdir()} == {
        *(SINGLE, "config.json", "generation_config.json"),
        *("tokenizer.json", "tokenizer_config.json", "chat_template.jinja"),
    }
    with pytest.raises(InputError, match="on top of the adapter"):
        policy.export(tmp_path / "stacked", adapter=True)


def test_our_own_adapter_loads_with_the_stop_ids_of_its_base(tmp_path):
    save_base(base := tmp_path / "base")
    policy = policies.language_model(base, lora_rank=2)
    policy = policy.replace(params=jax.tree.map(lambda x: x + 0.05, policy.params))
    policy.export(tmp_path / "adapter", adapter=True)
    assert_close(ours(load(tmp_path / "adapter")), ours(policy), 2e-4)
    policies.language_model(tmp_path / "adapter").export(tmp_path / "merged")
    assert_close(theirs(tmp_path / "merged"), ours(policy), 2e-4)
    edit_json(base / "generation_config.json", eos_token_id=5)
    assert load(tmp_path / "adapter").stop_ids == (5, 259)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"peft_type": "IA3"}, "peft_type='IA3'"),
        ({"init_lora_weights": "pissa"}, "init_lora_weights='pissa'"),
        ({"use_dora": True}, "use_dora=True"),
        ({"lora_bias": True}, "lora_bias=True"),
        ({"layer_replication": [[0, 2], [1, 2]]}, "layer_replication"),
        ({"trainable_token_indices": [3]}, "trainable_token_indices"),
        ({"a_future_option": 1}, "a_future_option"),
        ({"r": 4}, r"lora_B.weight of shape \(32, 4\)"),
        ({"lora_alpha": "x"}, "cannot be loaded"),
        ({"target_modules": ["q_proj"]}, "v_proj.*not targeted"),
        ({"target_modules": ["q_proj", "v_proj", "k_proj"]}, "k_proj.lora_B"),
        ({"base_model_name_or_path": None}, "names no base model"),
        ({"base_model_name_or_path": "/moved/away"}, "is an adapter.*'/moved/away'"),
        ({"base_model_name_or_path": "."}, "has an adapter too"),
    ],
)
def test_an_adapter_that_would_load_wrongly_is_refused(
    untied, tmp_path, monkeypatch, changes, message
):
    monkeypatch.chdir(tmp_path)
    save_adapter(tmp_path, untied)
    edit_json(tmp_path / "adapter_config.json", **changes)
    with pytest.raises(InputError, match=message):
        load(tmp_path)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("option", ["modules_to_save", "target_modules"])
def test_an_adapter_on_tied_embeddings_is_refused(model_folder, tmp_path, option):
    save_adapter(tmp_path, model_folder, **{option: ["lm_head"]})
    with pytest.raises(InputError, match="which its base ties"):
        load(tmp_path)


def test_a_named_file_comes_before_the_single_file_and_that_before_shards(tmp_path):
    sharded = save_base(tmp_path, shard="40KB")
    single = save_base(tmp_path / "other", initializer_range=0.1)
    shutil.copy(tmp_path / "other" / SINGLE, tmp_path)
    for name, model in ((None, single), (INDEX, sharded), (f"other/{SINGLE}", single)):
        edit_json(tmp_path / "config.json", transformers_weights=name)
        assert_close(theirs(tmp_path), logits(model))
        assert_close(ours(load(tmp_path)), logits(model), 1e-4)
    for name, message in ((f"../{SINGLE}", "outside its folder"), ("x.bin", "name safetensors")):
        edit_json(tmp_path / "config.json", transformers_weights=name)
        with pytest.raises(InputError, match=message):
            load(tmp_path)


@pytest.mark.parametrize(
    "rename",
    [
        lambda name: name.removeprefix("model."),
        lambda name: f"model.{name}",
        lambda name: name.replace(EMBEDDING, HEAD),
    ],
    ids=["headless", "wrapped", "only the tied head"],
)
def test_tensors_are_found_under_the_names_that_transformers_accepts(tmp_path, rename):
    wanted = logits(save_base(tmp_path))
    save_file({rename(k): x for k, x in load_file(tmp_path / SINGLE).items()}, tmp_path / SINGLE)
    assert_close(theirs(tmp_path), wanted)
    assert_close(ours(load(tmp_path)), wanted, 1e-4)


@pytest.mark.parametrize(
    ("extra", "message"),
    [
        ({HEAD: np.ones((272, 32), "f")}, "set tie_word_embeddings to false"),
        ({"norm.weight": np.ones(32, "f")}, "twice"),
        ({"model.norm.weight": np.ones(32, "int8")}, "type I8"),
        ({"other.lm_head.weight": np.ones(1, "f")}, "unknown tensors"),
    ],
)
def test_tensors_that_would_load_differently_are_refused(model_folder, tmp_path, extra, message):
    shutil.copytree(model_folder, tmp_path, dirs_exist_ok=True)
    save_file(load_file(model_folder / SINGLE) | extra, tmp_path / SINGLE)
    with pytest.raises(InputError, match=message):
        load(tmp_path)


def test_pickled_weights_are_refused(model_folder, tmp_path):
    shutil.copytree(model_folder, tmp_path, dirs_exist_ok=True)
    (tmp_path / SINGLE).rename(tmp_path / "pytorch_model.bin")
    with pytest.raises(InputError, match=r"convert a \.bin file"):
        load(tmp_path)


def cache_as_hub_model(cache, name, folder, uncached):
    """Put `folder` in the Hub's cache as the repository `name`, which also lists `uncached`."""
    repository, commit = cache / f"models--tests--{name}", "a" * 40
    shutil.copytree(folder, repository / "snapshots" / commit, ignore=lambda *_: uncached)
    listed = [*uncached, *(file.name for file in folder.iterdir())]
    tree = {"format_version": 1, "files": {x: {"size": 1, "blob_id": commit} for x in listed}}
    for path, text in (("refs/main", commit), (f"trees/{commit}.json", json.dumps(tree))):
        (repository / path).parent.mkdir()
        (repository / path).write_text(text)
    return f"tests/{name}"


def test_offline_a_cache_that_suits_transformers_is_enough(untied, tmp_path, monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(cache := tmp_path / "hub"))
    unread = ["trainer_state.json", "onnx/config.json", "merges.txt", "model_fp16.safetensors"]
    base = cache_as_hub_model(cache, "base", untied, unread)
    assert_close(ours(load(base)), theirs(untied), 1e-4)

    wanted = save_adapter(tmp_path / "adapter", untied)
    edit_json(tmp_path / "adapter" / "adapter_config.json", base_model_name_or_path=base)
    adapter = cache_as_hub_model(cache, "adapter", tmp_path / "adapter", unread)
    assert_close(ours(load(adapter)), wanted, 2e-4)

    for number, needed in enumerate([SINGLE, "chat_template.jinja"]):
        with pytest.raises(InputError, match=f"did not supply it.*{needed}"):
            load(cache_as_hub_model(cache, f"partial-{number}", untied, [needed]))


def test_a_token_beyond_the_embedding_is_refused_only_where_a_text_uses_it(tmp_path):
    folder = tmp_path / "model"
    tiny.save_model(folder, "qwen2", vocab_size=261)
    tiny.save_tokenizer(folder)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    tokenizer.add_tokens(["<picture>"], special_tokens=True)
    tokenizer.save_pretrained(folder)
    policy = policies.language_model(folder, max_new_tokens=16, stop="x")
    rollout = tiny.sample(policy, policy.encode(["Hi"]), group=2)
    with torch.no_grad():
        prompt = rollout.prompts.tokens[rollout.prompts.mask].tolist()
        model = transformers.AutoModelForCausalLM.from_pretrained(folder)
        wanted = model(torch.tensor([prompt])).logits[0, -1].log_softmax(-1).numpy()
    assert_close(rollout.logp[0, :, 0], wanted[rollout.tokens[0, :, 0]], 1e-4)

    def taught(**row):
        task = tasks.TextTask([{"prompt": "Hi", "completion": "Yes"} | row])
        return train("sft", policy, task, steps=1, prompts=1, mesh=tiny.ONE, progress=False)

    taught().policy.export(tmp_path / "out")
    assert policies.language_model(tmp_path / "out").vocabulary == 261
    for column in ("prompt", "completion"):
        with pytest.raises(InputError, match=r"Row 1: .*'<picture>'.*id 261.*only 261"):
            taught(**{column: "A <picture>"})
