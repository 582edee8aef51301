"""A plan's estimates of time, against counts by hand and against the real sampler."""

import dataclasses
import json

import jax
import pytest
import tiny

from jaxrl_llm import methods, plan
from jaxrl_llm.models import Config, layout
from jaxrl_llm.models.huggingface import tensors
from jaxrl_llm.planning.chips import Chip
from jaxrl_llm.planning.estimates import Layout
from jaxrl_llm.planning.programs import Step
from jaxrl_llm.planning.schedule import Carrying, carried_schedule, schedule
from jaxrl_llm.planning.timing import Clock, Lengths
from jaxrl_llm.policies import LanguageModel, running
from jaxrl_llm.sampling import room
from jaxrl_llm.sampling.generate import Sampler
from jaxrl_llm.step.sizes import Sizes

QWEN = {
    "model_type": "qwen2",
    "vocab_size": 151_936,
    "hidden_size": 1536,
    "intermediate_size": 8960,
    "num_hidden_layers": 28,
    "num_attention_heads": 12,
    "num_key_value_heads": 2,
    "max_position_embeddings": 4096,
    "tie_word_embeddings": True,
}
BODY, HEAD = 28 * 1536 * (2 * 1536 + 2 * 256 + 3 * 8960), 151_936 * 1536
FAST = Chip("gpu", 2**40, 1e30, 1e30, 1e30, 1e30)


@pytest.fixture(scope="module")
def seconds():
    """For 8 prompts of 129 tokens, each with 4 responses of 512."""
    config = Config.from_hugging_face(QWEN)
    options = {"dtype": "bfloat16", "attention": "cudnn", "max_prompt_tokens": 129}
    policy = LanguageModel(
        params=tensors.shapes(config), config=config, max_new_tokens=512, shapes="fixed", **options
    )
    usual = Step(methods.dr_grpo(prompts=8, group=4), policy, 1)

    def of(mesh, method=None, **rates):
        chip, step = FAST._replace(**rates), Step(method, policy, 1, policy) if method else usual
        return Clock(step, chip, Layout(mesh, 4).sizes(chip), Lengths(128, 512, 0)).seconds()

    return of


def test_with_slow_memory_sampling_takes_the_time_to_read_weights_cache_and_logits(seconds):
    cache = 32 * (128 + 513 / 2) * 28 * 2 * 256 * 2
    each_token = 2 * (BODY + HEAD) + cache + 12 * 32 * 151_936
    got = seconds({"data": 1}, bandwidth=1e6)["sampler"]
    assert got == pytest.approx((512 * each_token + 2 * BODY) / 0.8e6, rel=1e-4)  # one prefill
    halved = seconds({"tensor": 2}, bandwidth=1e6)["sampler"]
    assert halved == pytest.approx(got / 2, rel=1e-3)


def test_with_slow_arithmetic_the_update_takes_six_operations_for_a_weight_and_token(seconds):
    """The head's logits are computed twice, and so are attention's scores."""
    tokens, pairs = 8 * (128 + 4 * 512), 32 * 512 * (128 + 256) + 8 * 128 * 64
    flops = tokens * (6 * BODY + 8 * HEAD) + 14 * pairs * 28 * 1536
    assert seconds({"data": 1}, flops=1e9)["update"] == pytest.approx(flops / 0.6e9, rel=1e-3)
    assert seconds({"data": 8}, flops=1e9)["update"] == pytest.approx(flops / 4.8e9, rel=1e-3)


def test_a_teachers_logits_add_its_forward_pass_to_each_epoch_of_the_update(seconds):
    """The policy's head is not computed twice, since no other term reads its log-probs."""
    tokens, pairs = 8 * (128 + 4 * 512), 32 * 512 * (128 + 256) + 8 * 128 * 64
    flops = tokens * 8 * (BODY + HEAD) + 18 * pairs * 28 * 1536
    got = seconds({"data": 1}, methods.distill(divergence="jsd", epochs=2), flops=1e9)
    assert list(got) == ["sampler", "update"]
    assert got["update"] == pytest.approx(2 * flops / 0.6e9, rel=1e-3)


def test_with_slow_links_data_is_crossed_once_and_fsdp_for_each_micro_batch(seconds):
    half = (BODY + HEAD) / 2 / 0.8e3  # seconds, to send a byte for each weight between two chips
    assert seconds({"data": 2}, link=1e3)["update"] == pytest.approx(2 * 4 * half, rel=1e-3)
    assert seconds({"fsdp": 2}, link=1e3)["update"] == pytest.approx(4 * 3 * 2 * half, rel=1e-3)


def test_on_a_chip_of_endless_speed_sampling_takes_its_launches(seconds):
    """A token is a graph of 16 kernels a layer. A tensor axis adds two collectives to each."""
    layers = 28 * 16 * 2e-6
    alone = seconds({"data": 1})["sampler"]
    assert alone == pytest.approx(512 * (20e-6 + layers) + layers)
    split = seconds({"tensor": 2})["sampler"]
    assert split - alone == pytest.approx((512 * (2 * 28 + 2) + 2 * 28) * 10e-6)


@pytest.mark.parametrize(("group", "devices", "pool"), [(3, 2, None), (1, 1, 7)])
def test_the_schedule_is_the_real_samplers(monkeypatch, group, devices, pool):
    """The prompts are long, so there are few entries, and a prefill has room for two."""
    policy = tiny.language_model(dataclasses.replace(tiny.CONFIG, layers=1), 1.0, max_new_tokens=12)
    monkeypatch.setattr(room, "_pooled", lambda x, *_: x._replace(pool=pool, block=4))
    for read, weight in {Sampler._read_prompts: 1e5, Sampler._read_begun: 1e6}.items():

        def counted(*args, read=read, weight=weight):
            after = read(*args)  # and count it in the rows that were run, which are not needed
            return after._replace(usage=after.usage.at[:, 1].add(weight))

        monkeypatch.setattr(Sampler, read.__name__, counted)

    def run(prompts):
        sampler = running.sampler(
            policy.replace(stop_ids=(0, 1)), prompts, jax.random.key(0), group, slots=4 * devices
        )
        sampler = dataclasses.replace(sampler, limits=room.Limits(8, 64, 80))
        done = sampler.run()
        return sampler.rollout(done).mask.sum(-1), done.usage[0], done.steps

    prompts = tiny.prompts(*([i] * 41 for i in range(12)))
    with jax.set_mesh(layout.make_mesh({"data": devices})):
        lengths, usage, steps = jax.device_get(jax.jit(run)(prompts))
    sizes = room.reserved(12 // devices, 40, 4, 12, group)._replace(pool=pool, block=4)
    work = schedule(lengths.reshape(devices, -1, group), sizes, 40, 80)
    assert (10 * work.rereads + work.prefills, len(work.rows)) == (usage[1] // 1e5, steps)
    assert bool(work.rereads) == bool(pool)
    if devices == 1:
        assert usage[0] == work.rows.sum()
        assert usage[2] == (work.positions + 40 * work.rows).sum()


@pytest.mark.parametrize(("keeps_cache", "rereads"), [(True, 0), (False, 4)])
def test_with_carry_a_round_takes_its_tokens_divided_by_the_slots(keeps_cache, rereads):
    """Two devices have 8 slots each, and a round has 4 groups of 8 responses of about 100."""
    lengths = Lengths(20, 100, 0.8).of_responses(2 * 16 * 8, 400).reshape(2, 16, 8)
    sizes, rule = room.reserved(16, 20, 8, 400, 8), Carrying(4, 99, keeps_cache)
    work = carried_schedule(lengths, sizes, 20, 4096, rule)
    assert (work.rows == 8).all()
    assert len(work.rows) / work.rounds == pytest.approx(4 * 8 * 100 / 16, rel=0.15)
    assert (work.rounds, work.rereads) == (4, rereads)


def test_with_carry_the_sampler_is_compiled_for_all_the_groups_under_way():
    policy = tiny.language_model(max_prompt_tokens=8, max_new_tokens=8)
    step = Step(methods.dr_grpo(prompts=2, group=4, carry=6), policy, 1)
    _, sampler = next(step.traced(Sizes.on_devices(2, None, {"data": 1})))
    assert sampler.out_info[0].tokens.shape == (8, 4, 8)


def test_with_groups_of_one_a_prefill_serves_many_refills():
    """A step reads 64 prompts, of which a row has room for 16. There are 32 slots."""
    lengths = Lengths(256, 780, 0.8).of_responses(64, 3072).reshape(1, 64, 1)
    assert schedule(lengths, room.reserved(64, 1024, 32, 3072, 1), 256, 4096).prefills == 4


@pytest.mark.parametrize(
    ("mean", "spread"), [(780, 0.8), (3000, 1.5), (3072, 0.8), (1, 3), (50, 0)]
)
def test_lengths_have_the_stated_mean_within_the_limit(mean, spread):
    lengths = Lengths(10, mean, spread).of_responses(512, 3072)
    assert lengths.mean() == pytest.approx(mean, abs=0.5)
    assert 1 <= lengths.min() <= lengths.max() <= 3072


def test_the_mesh_is_picked_by_time(tmp_path):
    """A chip reads half the weights at each token if it shares them, which is worth the talk."""
    (tmp_path / "config.json").write_text(json.dumps(QWEN))
    options = {"prompts": 32, "group": 16, "max_new_tokens": 3072, "compile": False, "steps": 900}

    def planned(**given):
        return plan("bnpo", tmp_path, "v5e:4x4", progress=False, **options, **given)[0]

    best = planned()
    other = planned(mesh={"data": 4, "fsdp": 4}, micro_batch=best.micro_batch)
    assert (best.mesh["tensor"], best.fits, best.compiled) == (2, True, False)
    assert sum(best.seconds.values()) < sum(other.seconds.values())
    assert best.hours == pytest.approx(sum(best.seconds.values()) / 4)
