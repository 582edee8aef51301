"""The families whose layers are not all plain attention, against transformers and one device."""

import dataclasses
import json
import shutil

import jax
import numpy as np
import pytest
import tiny
import torch
import transformers
from model_folders import edit_config, load
from safetensors.numpy import load_file, save_file
from tiny import DELTA, ONE, assert_close

from jaxrl_llm import InputError, Rollout, methods, policies, tasks, train
from jaxrl_llm.cli import main
from jaxrl_llm.models import Config, Decoder, families, layout
from jaxrl_llm.models.architecture import AttentionLayer, DeltaLayer
from jaxrl_llm.models.huggingface import weights
from jaxrl_llm.policies import running
from jaxrl_llm.sampling.packing import pack
from jaxrl_llm.sampling.score import packed_scores

GEMMA = {"head_dim": 16, "query_pre_attn_scalar": 24, "sliding_window": 20, "pad_token_id": None}
GEMMA["rope_scaling"] = {"rope_type": "linear", "factor": 8.0}
SHARED = {"shared_expert_intermediate_size": 24}
# No count of layers is a multiple of its pattern, and the first has two periods before its rest.
KINDS = {
    "qwen3_5_text": DELTA | {"num_hidden_layers": 7, "full_attention_interval": 3},
    "qwen3_5_moe_text": tiny.EXPERTS | DELTA | SHARED | {"num_hidden_layers": 3},
    "gemma3_text": GEMMA | {"num_hidden_layers": 7},
    "mistral": {"sliding_window": 20, "tie_word_embeddings": False},
    "qwen2": {"use_sliding_window": True, "sliding_window": 20, "max_window_layers": 1},
    "smollm3": {"num_hidden_layers": 5, "pad_token_id": None},
}
MAIN = ["qwen3_5_text", "gemma3_text"]
RNG = np.random.default_rng(0)
IDS = RNG.integers(0, 256, (2, 70))


def spread_decays(model):
    """Give a delta layer's heads decays from slow to fast, so that an old state still matters."""
    for name, parameter in model.named_parameters():
        if name.endswith("A_log"):
            parameter.data = torch.linspace(-6, 1, len(parameter))


def save(folder, kind, **changes):
    model = tiny.save_model(folder, kind, **{"initializer_range": 0.1} | KINDS[kind] | changes)
    spread_decays(model)
    model.save_pretrained(folder)
    tiny.save_tokenizer(folder)
    return model


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    made = {}

    def of(kind):
        if kind not in made:
            folder = tmp_path_factory.mktemp(kind)
            made[kind] = folder, save(folder, kind)
        return made[kind]

    return of


def logits(policy):
    return jax.jit(Decoder(policy.config).apply)(running.network(policy).variables, IDS)


def their_logits(model):
    return model(input_ids=torch.tensor(IDS)).logits.detach().numpy()


def their_logp(model, rollout):
    """Each response alone, with its own copy of the prompt, over the whole vocabulary."""
    result = torch.zeros(rollout.tokens.shape)
    for p, g in np.ndindex(rollout.finished.shape):
        prompt = rollout.prompts.tokens[p][rollout.prompts.mask[p]].tolist()
        response = rollout.tokens[p, g][rollout.mask[p, g]].tolist()
        ids = torch.tensor([prompt + response])
        logp = model(ids, use_cache=False).logits[0, len(prompt) - 1 : -1].log_softmax(-1)
        result[p, g, : len(response)] = logp[range(len(response)), response]
    return result


def packed_logp(policy, rollout, width=640):
    """In two rows, each with several prompts and their responses."""
    packed = pack(rollout, width, False).take(0, 2, width)
    scores = packed_scores(running.network(policy), packed, width)
    return packed.to_grid(scores.logp, rollout.mask.shape)


def sampled(policy, prompts, group, slots, begun=None, **fields):
    def run(policy):
        sampler = running.sampler(policy, prompts, jax.random.key(0), group, slots=slots)
        sampler = dataclasses.replace(sampler, **fields)
        return sampler.rollout(sampler.advance(sampler.start(begun)))

    return jax.device_get(jax.jit(run)(policy))


@pytest.mark.parametrize("kind", KINDS)
def test_logits_sampling_and_gradients_match_transformers(saved, kind, tmp_path):
    """Prompts and responses are both shorter and longer than the window and the chunk.

    Three slots serve twelve responses. The prompt of one token stores nothing, in a used entry.
    """
    folder, model = saved(kind)
    policy = load(folder, max_new_tokens=90, stop_ids=(0, 1, 2, 3))
    assert_close(logits(policy), their_logits(model), 1e-4)

    prompts = tiny.prompts(IDS[0], IDS[1, :9], IDS[1, 40:], IDS[0, 5:8], [7], IDS[0, 9:11])
    rollout = sampled(policy, prompts, group=2, slots=3)
    assert rollout.mask.sum(-1).min() < 20 < 64 < rollout.mask.sum(-1).max()
    wanted = their_logp(model, rollout)
    assert_close(rollout.logp, wanted.detach().numpy(), 1e-4)
    assert_close(tiny.score(policy, rollout).logp, rollout.logp, 1e-4)

    signs = np.random.default_rng(0).normal(size=wanted.shape).astype("f") / 10
    model.zero_grad()
    (wanted * torch.tensor(signs)).sum().backward()
    shutil.copy(folder / "config.json", tmp_path)
    theirs = {name: p.grad.numpy() for name, p in model.named_parameters()}
    save_file(theirs, tmp_path / "model.safetensors")

    def total(params):
        logp = packed_logp(policy.replace(params=params), rollout)
        return (logp * signs).sum(), logp

    gradient, logp = jax.jit(jax.grad(total, has_aux=True))(policy.params)
    assert_close(logp, rollout.logp, 1e-4)
    errors = jax.tree.map(
        lambda x, y: np.abs(x - y).max() / np.abs(y).max(), gradient, load(tmp_path).params
    )
    assert max(jax.tree.leaves(errors)) < 1e-4, errors


@pytest.mark.parametrize("kind", KINDS)
def test_an_export_with_adapters_has_the_same_logits_in_transformers(saved, kind, tmp_path):
    from peft import AutoPeftModelForCausalLM

    base = policies.language_model(saved(kind)[0], lora_rank=2)
    rng = np.random.default_rng(0)
    noise = jax.tree.map(lambda x: np.float32(rng.normal(0, 0.05, x.shape)), base.params)
    policy = base.replace(params=noise)
    policy.export(tmp_path / "merged")
    policy.export(tmp_path / "adapter", adapter=True)
    wanted = logits(policy)
    assert np.abs(wanted - their_logits(saved(kind)[1])).max() > 0.05
    merged = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "merged")
    assert_close(their_logits(merged), wanted, 1e-4)
    adapted = AutoPeftModelForCausalLM.from_pretrained(tmp_path / "adapter")
    assert_close(their_logits(adapted), wanted, 1e-4)
    again = (policies.language_model(tmp_path / x) for x in ("merged", "adapter"))
    assert_close(*(x.params for x in again))


def save_multimodal(folder, kind):
    """A checkpoint in the released layout, with a vision tower."""
    torch.manual_seed(0)
    text = tiny.SIZES | KINDS[f"{kind}_text"] | {"initializer_range": 0.1, "eos_token_id": 257}
    vision = {"hidden_size": 16, "intermediate_size": 16}
    if kind == "gemma3":
        vision |= {"num_hidden_layers": 1, "num_attention_heads": 2, "image_size": 32}
        more = {"mm_tokens_per_image": 4}
    else:
        vision |= {"depth": 1, "num_heads": 2, "out_hidden_size": 32, "num_position_embeddings": 4}
        more = {}
    config = transformers.AutoConfig.for_model(
        kind, text_config=text, vision_config=vision, tie_word_embeddings=True, **more
    )
    model = transformers.AutoModelForImageTextToText.from_config(config).eval()
    spread_decays(model)
    model.save_pretrained(folder)
    (folder / "generation_config.json").unlink()
    tiny.save_tokenizer(folder)
    return model


@pytest.mark.parametrize("kind", ["qwen3_5", "gemma3"])
def test_a_multimodal_checkpoint_and_its_adapters_load_and_export_as_text(kind, tmp_path):
    from peft import AutoPeftModelForCausalLM, LoraConfig, PeftModel, get_peft_model

    model = save_multimodal(tmp_path / "base", kind)
    file = tmp_path / "base" / "model.safetensors"
    if kind == "qwen3_5":
        save_file(load_file(file) | {"mtp.fc.weight": np.ones((2, 2), "f")}, file, {"format": "pt"})
    assert any("vis" in name for name in load_file(file))
    policy = policies.language_model(tmp_path / "base")
    assert policy.stop_ids == (257, 259)
    assert_close(logits(policy), their_logits(model), 1e-4)
    policy.export(tmp_path / "text")
    text = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "text")
    assert type(text).__name__ == text.config.architectures[0]
    assert_close(their_logits(text), their_logits(model), 1e-4)

    ours = policy.with_lora(2)
    ours = ours.replace(params=jax.tree.map(lambda x: x + 0.02, ours.params))
    ours.export(tmp_path / "ours", adapter=True)
    in_peft = AutoPeftModelForCausalLM.from_pretrained(tmp_path / "ours")
    assert_close(their_logits(in_peft), logits(ours), 1e-4)
    as_in_trl = getattr(transformers, type(model).__name__).from_pretrained(tmp_path / "base")
    as_in_trl = PeftModel.from_pretrained(as_in_trl, tmp_path / "ours")
    assert_close(their_logits(as_in_trl), logits(ours), 1e-4)
    assert_close(logits(policies.language_model(tmp_path / "ours")), logits(ours), 1e-4)

    model.name_or_path = str(tmp_path / "base")
    theirs = get_peft_model(model, LoraConfig(target_modules="all-linear", init_lora_weights=False))
    theirs.save_pretrained(tmp_path / "theirs")
    assert_close(logits(policies.language_model(tmp_path / "theirs")), their_logits(theirs), 1e-4)


def test_a_mistral_that_transformers_saves_again_as_ministral_loads_and_exports(tmp_path):
    types = ["full_attention", "sliding_attention"]
    tiny.save_model(tmp_path / "first", "mistral", sliding_window=5, layer_types=types, head_dim=8)
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "first")
    model.save_pretrained(tmp_path)
    tiny.save_tokenizer(tmp_path)
    assert json.loads((tmp_path / "config.json").read_text())["model_type"] == "ministral"
    policy = policies.language_model(tmp_path)
    assert_close(logits(policy), their_logits(model), 1e-4)
    policy.export(tmp_path / "out")
    exported = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out")
    assert_close(their_logits(exported), their_logits(model), 1e-4)


WINDOW = AttentionLayer(tiny.CONFIG.rope, 5)
# Every new part at once, which no one family has.
MIXED = dataclasses.replace(
    tiny.CONFIG,
    layers=3,
    pattern=(DeltaLayer(2, 4, 4, 6, 4), WINDOW, AttentionLayer(None)),
    **{"gated_attention": True, "rotated_share": 0.5, "norm_offset": 1.0, "output_norms": True},
    **{"experts": 2, "active_experts": 1, "shared_expert_width": 8, "embedding_scale": 4.0},
)
MESHES = {
    "dense": {"data": 2, "fsdp": 2, "tensor": 2},
    "sparse": {"fsdp": 2, "expert": 2, "tensor": 2},
}


@pytest.mark.skipif(jax.device_count() < 8, reason="needs 8 devices")
@pytest.mark.parametrize("kind", [*MAIN, "qwen3_5_moe_text"])
def test_eight_devices_train_as_one_does_and_the_task_is_learnt(kind, tmp_path):
    """The task is to write low ids, which half of the tokens have at first.

    The other families have no weight or cache that is sharded in another way.
    """
    sizes = {"num_hidden_layers": 2, "initializer_range": 0.05}
    if kind == "gemma3_text":
        sizes |= {"sliding_window_pattern": 2, "sliding_window": 4}
    else:
        sizes |= {"full_attention_interval": 2}
    save(tmp_path, kind, **sizes)
    rows = [{"prompt": "Q" * (i + 1)} for i in range(8)]
    task = tasks.TextTask(
        rows, [lambda completion_ids: [np.less(x, 128).mean() for x in completion_ids]]
    )

    def run(steps, mesh):
        policy = policies.language_model(tmp_path, max_new_tokens=8, mesh=mesh)
        options = {"prompts": 4, "group": 8, "lr": 0.01, "progress": False}
        return train("dr-grpo", policy, task, steps=steps, mesh=mesh, **options).metrics

    alone, spread = run(60, ONE), run(2, MESHES["sparse" if "moe" in kind else "dense"])
    assert alone["reward"][0] < 0.6 < 0.9 < alone["reward"][-1]
    assert_close(spread["reward"], alone["reward"][:2])
    assert_close(spread["grad_norm"], alone["grad_norm"][:2], 1e-3)


@pytest.fixture(scope="module")
def mixed():
    return tiny.language_model(MIXED, scale=5.0, max_new_tokens=14, stop_ids=(0,))


def test_a_begun_response_goes_on_as_if_it_had_never_stopped(mixed):
    prompts = tiny.prompts([3, 4, 5, 6, 7, 8, 9, 10], [5], [9, 2])
    whole = sampled(mixed, prompts, group=3, slots=9)
    lengths = np.minimum(whole.mask.sum(-1), [[0, 1, 9], [2, 7, 12], [1, 5, 6]])
    assert ((lengths > WINDOW.window) & (lengths < whole.mask.sum(-1))).any()
    again = sampled(mixed, prompts, 3, 4, tiny.cut(whole, lengths), packs_begun=True)
    assert np.array_equal(again.tokens, whole.tokens)
    assert_close(again.logp, whole.logp, 1e-4)


def test_the_caches_stop_growing_at_the_window(mixed):
    def sizes(prompt, new):
        prompts, policy = tiny.prompts([1] * prompt), mixed.replace(max_new_tokens=new)
        caches = jax.eval_shape(running.sampler(policy, prompts, jax.random.key(0), 2).start).caches
        return [sum(x.size for x in memory.values()) for memory in caches]

    short, long = sizes(16, 16), sizes(100, 150)
    assert short[:2] == long[:2]
    assert long[2] > 8 * short[2]


def test_a_critic_and_its_policy_get_the_gradients_of_the_padded_grid(monkeypatch):
    config = dataclasses.replace(
        MIXED, layers=2, experts=0, active_experts=0, shared_expert_width=0
    )
    mixed = tiny.language_model(config, scale=5.0, max_new_tokens=14)
    rng = np.random.default_rng(0)
    prompts = tiny.prompts(*(rng.integers(0, 24, n) for n in (1, 9, 4, 6)))
    lengths = rng.integers(1, 15, (4, 2))
    tokens, mask = rng.integers(0, 24, (4, 2, 14)), np.arange(14) < lengths[..., None]
    made = Rollout(prompts, tokens, mask, None, lengths < 14, rng.random((4, 2, 1)))
    made = made._replace(logp=tiny.score(mixed, made).logp)
    method = methods.bpco(**tiny.SGD | {"lr": 0.01}, critic_lr=0.1, minibatches=1)

    def outcome():
        change, metrics, state = tiny.take_step(method, mixed, made, steps=2)
        return change, metrics["grad_norm"], state.critic[0]

    packed = outcome()
    monkeypatch.setattr(running, "packs", lambda _: False)
    assert packed[1] > 0.01
    assert_close(packed, outcome(), 1e-4)


@pytest.mark.parametrize("kind", MAIN)
def test_in_bfloat16_the_sampler_agrees_with_the_trainer_and_float32(saved, kind):
    exact = load(saved(kind)[0], max_new_tokens=70)
    policy = exact.replace(dtype="bfloat16")
    rollout = sampled(policy, tiny.prompts(IDS[0, :30], IDS[1, :4]), group=2, slots=4)
    for logp in (jax.jit(packed_logp)(policy, rollout), tiny.score(exact, rollout).logp):
        assert np.abs(logp - rollout.logp).mean() < 0.03


def test_a_batch_may_be_padded_on_either_side(saved):
    policy = load(saved("qwen3_5_text")[0])
    mask = np.stack([np.arange(70) >= 9, np.arange(70) < 61])
    padded = np.stack([np.roll(IDS[0], 9), IDS[0]])
    both = jax.jit(Decoder(policy.config).apply)({"params": policy.params}, padded, mask)
    assert_close((both[0, 9:], both[1, :61]), (logits(policy)[0, :61],) * 2, 1e-4)


# Qwen3.5-4B's and gemma-3-27b-it's, as published, without the keys for images.
QWEN_4B = {
    "model_type": "qwen3_5",
    "tie_word_embeddings": True,
    "text_config": {
        **{"attention_bias": False, "attention_dropout": 0.0, "attn_output_gate": True},
        **{"full_attention_interval": 4, "head_dim": 256, "hidden_act": "silu"},
        **{"hidden_size": 2560, "intermediate_size": 9216, "linear_conv_kernel_dim": 4},
        **{"linear_key_head_dim": 128, "linear_num_key_heads": 16, "linear_num_value_heads": 32},
        **{"linear_value_head_dim": 128, "max_position_embeddings": 262144, "mlp_only_layers": []},
        **{"model_type": "qwen3_5_text", "mtp_num_hidden_layers": 1, "num_attention_heads": 16},
        **{"mtp_use_dedicated_embeddings": False, "num_hidden_layers": 32, "use_cache": True},
        **{"num_key_value_heads": 4, "rms_norm_eps": 1e-06, "tie_word_embeddings": True},
        **{"vocab_size": 248320, "mamba_ssm_dtype": "float32"},
        "rope_parameters": {
            **{"mrope_interleaved": True, "mrope_section": [11, 11, 10], "rope_type": "default"},
            **{"rope_theta": 10000000, "partial_rotary_factor": 0.25},
        },
    },
}
GEMMA_27B = {
    "model_type": "gemma3",
    "text_config": {
        **{"head_dim": 128, "hidden_size": 5376, "intermediate_size": 21504},
        **{"model_type": "gemma3_text", "num_attention_heads": 32, "num_hidden_layers": 62},
        **{"num_key_value_heads": 16, "query_pre_attn_scalar": 168, "sliding_window": 1024},
        "rope_scaling": {"factor": 8.0, "rope_type": "linear"},
    },
}


@pytest.mark.parametrize("published", [QWEN_4B, GEMMA_27B], ids=["qwen", "gemma"])
def test_a_published_config_reads_as_transformers_fills_it_in(published):
    theirs = transformers.AutoConfig.for_model(**json.loads(json.dumps(published))).text_config
    config = Config.from_hugging_face(published)
    assert config == Config.from_hugging_face(theirs.to_dict())
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(theirs)
    assert config.active_weights == sum(x.numel() for x in model.parameters() if x.ndim == 2)


@pytest.mark.parametrize(
    ("kind", "changes", "message"),
    [
        ("gemma3_text", {"model_type": "gemma2"}, "families: Qwen2.*Qwen3.5.*Gemma 3.*Mistral"),
        ("gemma3_text", {"final_logit_softcapping": 30.0}, "final_logit_softcapping"),
        ("gemma3_text", {"use_bidirectional_attention": True}, "not causal"),
        ("gemma3_text", {"hidden_activation": "gelu"}, "must be gelu_pytorch_tanh"),
        ("gemma3_text", {"sliding_window": 0}, "sliding_window must be a whole number"),
        ("gemma3_text", {"num_hidden_layers": 6}, "layer_types lists 7 layers"),
        ("qwen3_5_text", {"attn_output_gate": False}, "attn_output_gate"),
        ("qwen3_5_text", {"layer_types": ["mamba"] * 7}, "'mamba' is not supported"),
        ("qwen3_5_text", {"linear_num_value_heads": 3}, "a multiple of linear_num_key_heads"),
        ("mistral", {"logit_scale": 0.5}, "logit_scale"),
        ("smollm3", {"use_sliding_window": True}, "use_sliding_window"),
    ],
)
def test_a_key_that_would_change_the_result_is_refused_by_name(saved, kind, changes, message):
    config = json.loads((saved(kind)[0] / "config.json").read_text())
    assert Config.from_hugging_face(config | {"unsloth_version": "2026.1"})
    with pytest.raises(InputError, match=message):
        Config.from_hugging_face(config | changes)


def test_an_option_that_transformers_gains_is_refused(saved, monkeypatch):
    config = json.loads((saved("mistral")[0] / "config.json").read_text())
    to_dict = transformers.MistralConfig.to_dict
    monkeypatch.setattr(transformers.MistralConfig, "to_dict", lambda x: to_dict(x) | {"sinks": 0})
    assert Config.from_hugging_face(config | {"sinks": 0})
    with pytest.raises(InputError, match="sets sinks to 4"):
        Config.from_hugging_face(config | {"sinks": 4})


def test_what_a_model_cannot_do_is_refused_before_it_loads(saved, tmp_path, monkeypatch, capsys):
    import talker

    monkeypatch.setattr(weights, "load", lambda *_: pytest.fail("The weights were read."))
    shutil.copy(saved("gemma3_text")[0] / "config.json", tmp_path)
    tiny.save_tokenizer(tmp_path, template=talker.template("gemma3"), bos=True)
    assert (
        main(f"train --model {tmp_path} --tools test_episodes:add --out {tmp_path}/a".split()) == 2
    )
    assert "ignores tools" in capsys.readouterr().err
    edit_config(tmp_path, model_type="phi3")
    assert main(f"train --model {tmp_path} --out {tmp_path}/b".split()) == 2
    said = capsys.readouterr().err
    assert all(family.name in said for family in families.FAMILIES)
    narrow = dataclasses.replace(MIXED, pattern=(DeltaLayer(1, 2, 4, 4, 4),))
    with pytest.raises(InputError, match="1 key heads in delta layers do not divide over tensor=2"):
        layout.check(narrow, {"tensor": 2})
