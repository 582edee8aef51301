"""Trained models, loaded back by transformers and PEFT."""

import json
import os
import shutil

import jax
import numpy as np
import optax
import pytest
import tiny
import torch
import transformers
from tiny import assert_close

from jaxrl_llm import InputError, policies, tasks, train
from jaxrl_llm.cli import main
from jaxrl_llm.models import Decoder
from jaxrl_llm.policies import running
from jaxrl_llm.storage import array_store

IDS = np.random.default_rng(0).integers(0, 256, (2, 24))
ASK = [{"role": "user", "content": "Hi"}]
LLAMA3 = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 16,
    "rope_theta": 5e5,
}
YARN = {
    "rope_type": "yarn",
    "factor": 32.0,
    "original_max_position_embeddings": 64,
    "beta_slow": 2,
    "attn_factor": 0.5,
    "rope_theta": 1e4,
}


def ours(policy):
    return jax.jit(Decoder(policy.config).apply)(running.network(policy).variables, IDS)


@torch.no_grad()
def theirs(model):
    return model(torch.tensor(IDS)).logits.float().numpy()


def load(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder)


def shaken(policy):
    noise = jax.tree.map(
        lambda x: np.random.default_rng(x.size).normal(0, 0.05, x.shape), policy.params
    )
    return policy.replace(params=optax.tree.add(policy.params, noise))


@pytest.mark.parametrize(
    ("kind", "changes", "rank"),
    [
        ("qwen2", {"rope_parameters": {"rope_type": "default", "rope_theta": 1e6}}, None),
        ("llama", {"tie_word_embeddings": False, "rope_parameters": LLAMA3}, 2),
        ("qwen3", {"head_dim": 16, "rope_parameters": YARN}, None),
        ("qwen3_moe", tiny.EXPERTS, 2),
    ],
)
def test_an_export_has_our_logits_in_both_config_layouts(tmp_path, kind, changes, rank):
    tiny.save_model(tmp_path, kind, **changes)
    tiny.save_tokenizer(tmp_path)
    policy, out = shaken(policies.language_model(tmp_path, lora_rank=rank)), tmp_path / "out"
    policy.export(out)
    wanted = ours(policy)
    assert np.abs(wanted - theirs(load(tmp_path))).max() > 0.1
    assert_close(theirs(load(out)), wanted, 2e-4)
    config = json.loads((out / "config.json").read_text())
    for absent in (["rope_parameters"], ["rope_theta", "rope_scaling"]):
        (out / "config.json").write_text(
            json.dumps({k: x for k, x in config.items() if k not in absent})
        )
        assert policies.language_model(out).config == policy.config
    exported = transformers.AutoTokenizer.from_pretrained(out)
    assert exported.apply_chat_template(ASK, add_generation_prompt=True)[
        "input_ids"
    ] == policy.tokenizer.encode(ASK)


@pytest.mark.parametrize("scale", [None, 1.0])
def test_an_export_has_no_key_that_training_ignored_and_a_server_applies(tmp_path, scale):
    rope = YARN | {"extrapolation_factor": 0.5, "attention_factor": scale}
    ignored = {"sliding_window": 4, "dual_chunk_attention_config": {"chunk_size": 8}}
    model = tiny.save_model(tmp_path, "llama", rope_parameters=rope, **ignored)
    tiny.save_tokenizer(tmp_path)
    asked = {"repetition_penalty": 1.3, "do_sample": True, "temperature": 0.7}
    (tmp_path / "generation_config.json").write_text(json.dumps(asked))
    policies.language_model(tmp_path).export(tmp_path / "out")
    assert_close(theirs(load(tmp_path / "out")), theirs(model))

    config = json.loads((tmp_path / "out" / "config.json").read_text())
    assert not ignored.keys() & config.keys()
    usual = 1 + 0.1 * np.log(32)
    for written in config["rope_parameters"], config["rope_scaling"]:
        assert "extrapolation_factor" not in written
        assert_close(usual * written.get("attn_factor", 1), scale or usual)
    generation = transformers.GenerationConfig.from_pretrained(tmp_path / "out")
    assert generation.repetition_penalty in (None, 1)
    assert generation.temperature == 0.7


@pytest.mark.parametrize("rank", [None, 2])
def test_a_run_exports_and_loads_as_a_model(model_folder, tmp_path, monkeypatch, capsys, rank):
    import peft

    monkeypatch.chdir(tmp_path)
    policy = policies.language_model(model_folder, max_new_tokens=4, lora_rank=rank)
    task = tasks.TextTask([{"prompt": "Q", "completion": "yes"}])
    trained = train(
        "sft", policy, task, steps=3, lr=0.02, prompts=1, out="run", progress=False
    ).policy
    wanted = ours(trained)
    assert np.abs(wanted - ours(policy)).max() > 0.05
    assert_close(policies.language_model("run").params, trained.params, 0)
    assert (
        main(["export", "run", "whole"])
        == main(["export", "run", "half", "--dtype", "bfloat16"])
        == 0
    )
    assert_close(theirs(load("whole")), wanted)
    assert load("half").dtype == torch.bfloat16
    assert_close(theirs(load("half")), wanted, 0.03)
    assert main(["export", "run", "adapter", "--adapter"]) == (0 if rank else 2)
    if rank:
        assert_close(theirs(peft.AutoPeftModelForCausalLM.from_pretrained("adapter")), wanted)
        with pytest.raises(InputError, match="adapters of rank 2"):
            policies.language_model("run", lora_rank=4)
    capsys.readouterr()
    for words, message in (("run whole", "not an empty folder"), ("whole other", "not a run's")):
        assert main(["export", *words.split()]) == 2
        assert message in capsys.readouterr().err


@pytest.fixture(scope="module")
def sharded_run(tmp_path_factory):
    """A run of four layers, saved from a mesh in chunks of a few rows. Also its policy."""
    folder = tmp_path_factory.mktemp("sharded")
    tiny.save_model(folder, "qwen3_moe", num_hidden_layers=4, **tiny.EXPERTS)
    tiny.save_tokenizer(folder)
    task = tasks.TextTask([{"prompt": "Q", "completion": "yes"}] * 2)
    options = {"steps": 1, "lr": 0.02, "prompts": 2, "mesh": {"fsdp": 2}, "progress": False}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("jaxrl_llm.storage.checkpoints._CHUNK_BYTES", 6000)
        run = train("sft", policies.language_model(folder), task, out=folder / "run", **options)
    return folder / "run", run.policy


def test_an_export_writes_shards_while_it_reads_a_few_layers_at_a_time(
    sharded_run, tmp_path, monkeypatch
):
    (run, trained), read, reads = sharded_run, array_store.read_rows, []

    def noted(array, start, stop):
        if array.ndim > 3:
            reads.append((stop - start, len(list(tmp_path.glob("*.safetensors")))))
        return read(array, start, stop)

    monkeypatch.setattr(array_store, "read_rows", noted)
    monkeypatch.setattr("jaxrl_llm.policies.origins._read_bytes", lambda: 20_000)
    monkeypatch.setattr("jaxrl_llm.policies.export.SHARD_BYTES", 20_000)
    assert main(["export", str(run), str(tmp_path)]) == 0
    layers, written = zip(*reads, strict=True)
    assert max(layers) == 2
    assert written[-1] > written[0] + 4
    assert_close(theirs(load(tmp_path)), ours(trained), 2e-4)


def test_half_an_export_does_not_load_and_is_replaced_by_the_next(
    sharded_run, tmp_path, monkeypatch
):
    def killed(output, name):
        if not (tmp_path / "left").exists():
            shutil.copytree(output.local, tmp_path / "left", ignore=lambda *_: [".writer-1"])

    with monkeypatch.context() as patch:
        patch.setattr("jaxrl_llm.policies.export.SHARD_BYTES", 20_000)
        patch.setattr("jaxrl_llm.storage.outputs.Output.hand_over", killed)
        assert main(["export", str(sharded_run[0]), str(tmp_path / "first")]) == 0
    with pytest.raises(InputError, match=r"config\.json"):
        policies.language_model(tmp_path / "left")
    assert main(["export", str(sharded_run[0]), str(tmp_path / "left")]) == 0
    assert [x.name for x in (tmp_path / "left").glob("*.safetensors")] == ["model.safetensors"]


def test_adapters_are_not_put_on_other_weights(tmp_path):
    tiny.save_model(tmp_path, "qwen2")
    tiny.save_tokenizer(tmp_path)
    policy = policies.language_model(tmp_path, max_new_tokens=4, lora_rank=2)
    task = tasks.TextTask([{"prompt": "Q", "completion": "yes"}])
    train("sft", policy, task, steps=1, lr=0.02, prompts=1, out=tmp_path / "run", progress=False)
    tiny.save_model(tmp_path, "qwen2", initializer_range=0.1)
    with pytest.raises(InputError, match="was trained on other weights"):
        policies.language_model(tmp_path / "run")


@pytest.mark.parametrize("has_generation_config", [True, False])
def test_a_base_model_taught_by_sft_ends_its_turn_here_and_in_transformers(
    tmp_path, has_generation_config
):
    """As in Qwen2.5-Math, only <|endoftext|> is listed as a stop, and turns end otherwise."""
    tiny.save_model(tmp_path, "qwen2", initializer_range=0.02, eos_token_id=257)
    tiny.save_tokenizer(tmp_path)
    ends = {"eos_token": "<|endoftext|>", "pad_token": "<|endoftext|>"}
    transformers.AutoTokenizer.from_pretrained(tmp_path, **ends).save_pretrained(tmp_path)
    if not has_generation_config:
        (tmp_path / "generation_config.json").unlink()
    policy = policies.language_model(tmp_path, max_new_tokens=8, stop="never")
    task = tasks.TextTask([{"prompt": ASK, "completion": "42"}])
    options = {"steps": 40, "lr": 0.01, "prompts": 1, "mesh": tiny.ONE, "progress": False}
    policy = train("sft", policy, task, **options).policy
    prompt = policy.tokenizer.encode(ASK)
    rollout = tiny.sample(policy, tiny.prompts(prompt), group=1, greedy=True)
    wanted = [*policy.tokenizer.encode("42"), 259]
    assert (rollout.tokens[rollout.mask].tolist(), rollout.finished.item()) == (wanted, True)
    policy.export(tmp_path / "out")
    generated = load(tmp_path / "out").generate(torch.tensor([prompt]), max_new_tokens=8)
    assert generated[0, len(prompt) :].tolist() == wanted


def test_an_export_encodes_as_its_tokenizer_json_does_whatever_class_was_named(tmp_path):
    tiny.save_model(folder := tmp_path / "model", "llama")
    tiny.save_tokenizer(folder)
    wanted = transformers.AutoTokenizer.from_pretrained(folder).encode("a b ab")
    settings = folder / "tokenizer_config.json"
    settings.write_text(settings.read_text().replace("TokenizersBackend", "GemmaTokenizer"))
    policies.language_model(folder).export(tmp_path / "out")
    assert transformers.AutoTokenizer.from_pretrained(tmp_path / "out").encode("a b ab") == wanted


@pytest.mark.parametrize("adapter", [False, True])
def test_the_weights_follow_the_umask_as_the_other_files_do(model_folder, tmp_path, adapter):
    policy, before = policies.language_model(model_folder).with_lora(2), os.umask(0o027)
    try:
        policy.export(tmp_path / "out", adapter=adapter)
    finally:
        os.umask(before)
    modes = {(x.suffix, x.stat().st_mode & 0o777) for x in (tmp_path / "out").iterdir()}
    assert modes >= {(".safetensors", 0o640), (".json", 0o640)}
    assert {mode for _, mode in modes} == {0o640}
