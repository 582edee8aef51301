"""`encode`, `decode`, `trace_lengths` and `generate` on a language model."""

import jax
import numpy as np
import pytest
import tiny

from jaxrl_llm import InputError, Rollout, policies, tasks, train
from jaxrl_llm.policies import generation
from jaxrl_llm.rewards.grading import arguments
from jaxrl_llm.sampling.compiler import Compiler
from jaxrl_llm.tasks.encoded import Encoded
from jaxrl_llm.text.tokenizer import Tokenizer

TEXTS = ["a longer question than the others, by a long way", "2 + 2?", "Größe?"]


def user(text):
    return [{"role": "user", "content": text}]


def unpadded(prompts):
    return [x[m].tolist() for x, m in zip(*jax.device_get(prompts[1:]), strict=True)]


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("lively")
    tiny.save_tokenizer(folder)
    return folder, tiny.save_model(folder, "qwen2", vocab_size=261)


@pytest.fixture(scope="module")
def policy(saved):
    return policies.language_model(saved[0], max_new_tokens=5, max_prompt_tokens=100)


@pytest.fixture(scope="module")
def theirs(saved):
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(saved[0])


def test_prompts_are_encoded_as_transformers_does_and_padded_on_the_left(policy, theirs):
    def templated(messages):
        return theirs.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]

    prompts = policy.encode(["2 + 2?", user("hi")], ids=[17, 3])
    assert unpadded(prompts) == [templated(user("2 + 2?")), templated(user("hi"))]
    assert (prompts.ids.tolist(), prompts.tokens.shape) == ([17, 3], (2, 32))
    assert prompts.mask[:, -1].all()
    assert unpadded(policy.encode(TEXTS, chat=False)) == theirs(TEXTS)["input_ids"]
    assert unpadded(policy.encode(["hi"], system="Be brief.")) == [
        templated([{"role": "system", "content": "Be brief."}, *user("hi")])
    ]


@pytest.mark.parametrize(
    ("prompts", "options", "message"),
    [
        ("2 + 2?", {}, r"not a str.*\[prompt\]"),
        ([], {}, "no prompts"),
        (user("hi"), {}, r"one conversation.*\[messages\]"),
        (["a", " "], {}, r"prompts\[1\] is empty"),
        ([[1, 2]], {}, r"prompts\[0\] must be text"),
        ([[{"role": "user"}]], {}, r"prompts\[0\] must be text"),
        (["a", "x" * 101], {"chat": False}, r"prompts\[1\] has 101 tokens.*is 100"),
        (["a"], {"thinking": [True, False]}, "each of the 1 prompts"),
        (["a"], {"chat": False, "system": "s"}, "as it is"),
        (["a"], {"ids": [-1]}, "ids must"),
        (["a"], {"ids": [0.5]}, "ids must"),
        (["a"], {"samples": 0}, "samples must"),
        (["a"], {"samples": 2, "greedy": True}, "one greedy response"),
        (["a"], {"seed": -1}, "seed must"),
    ],
)
def test_bad_prompts_and_options_are_refused(policy, prompts, options, message):
    with pytest.raises(InputError, match=message):
        (policy.encode if "ids" in options else policy.generate)(prompts, **options)


@pytest.mark.parametrize("both_ways", [False, True])
@pytest.mark.parametrize("template", tiny.THINKING)
def test_texts_and_traces_are_those_that_the_trainer_finds(policy, template, both_ways, tmp_path):
    tiny.save_tokenizer(tmp_path, template=tiny.THINKING[template] + "{# <think> #}")
    policy = policy.replace(tokenizer=Tokenizer(tmp_path))
    asked = [user("Say <think>"), user("hi")]
    if not both_ways:
        asked.append([*user("hi"), {"role": "assistant", "content": "<think>\nso, at some length"}])
    task = tasks.TextTask([{"prompt": x} for x in asked], [])
    data = Encoded(task, task.rows, policy, empty_traces=both_ways)
    if both_ways:
        prompts = policy.encode(asked + asked, thinking=[True, True, False, False])
    else:
        prompts = policy.encode(asked)
    tiny.assert_close(prompts, data.prompts(np.arange(len(prompts.ids))))

    said = [
        policy.tokenizer.encode(x) for x in ("<think>a</think> b", "a</think>b", "<think>", "b")
    ]
    tokens = np.tile([np.pad(x, (0, 20 - len(x))) for x in said], (len(prompts.ids), 1, 1))
    rollout = Rollout(prompts, tokens, tokens > 0, None, np.ones(tokens.shape[:2], bool))
    lengths = policy.trace_lengths(rollout, must_think=both_ways)
    assert lengths.tolist() == data.trace_lengths(rollout).tolist()
    assert lengths[0, :3].tolist() == [16, 9, -1]
    for only in (False,) if both_ways else (False, True):
        seen = arguments(data.completions(rollout._replace(trace_lengths=lengths), only))[
            "completions"
        ]
        texts = policy.decode(rollout, answers_only=only)
        assert [x for group in texts for x in group] == [x[0]["content"] for x in seen]
    plain = rollout._replace(prompts=policy.encode(["a"] * len(tokens), chat=False))
    assert policy.trace_lengths(plain) is None


def test_greedy_texts_are_those_of_transformers_in_the_order_asked(policy, saved, theirs):
    wanted = []
    for text in TEXTS:
        ids = theirs(text, return_tensors="pt")["input_ids"]
        new = saved[1].generate(ids, max_new_tokens=5, do_sample=False)[0, ids.shape[1] :]
        wanted.append([theirs.decode(new[new != 259])])
    assert len({x for (x,) in wanted}) == 3
    assert policy.generate(TEXTS, greedy=True, chat=False, batch=2) == wanted
    sharded = policies.language_model(saved[0], max_new_tokens=5, mesh={"fsdp": 2, "tensor": 2})
    assert sharded.generate(TEXTS, greedy=True, chat=False) == wanted


def test_samples_follow_the_seed_and_many_prompts_share_one_bounded_program(policy, on_host):
    generation._programs_for.cache_clear()
    compiled, original = [], Compiler.compile
    on_host(Compiler, "compile", lambda *x, **k: compiled.append(x[1]) or original(*x, **k))
    texts = policy.generate(["same"] * 4, samples=5, batch=3)
    assert [len(group) for group in texts] == [5] * 4
    assert len({x for group in texts for x in group}) == 20
    assert policy.generate(["same"] * 4, samples=5, batch=3) == texts
    assert policy.generate(["same"] * 4, samples=5, batch=3, seed=1) != texts
    assert policy.generate(["same"] * 9, samples=5, batch=3)[:4] == texts
    assert len(compiled) == 3  # the sampler has a start, a loop and an end


def test_prompts_that_are_asked_one_by_one_share_programs_and_get_the_texts_of_a_batch(policy):
    prompts = ["a" * n for n in (3, 20, 40)]
    together = policy.generate(prompts, greedy=True, chat=False)
    generation._programs_for.cache_clear()
    assert [policy.generate([x], greedy=True, chat=False)[0] for x in prompts] == together
    assert len(generation.PolicyCompiler(policy)._programs) == 3


def test_generate_runs_where_the_weights_are_and_does_not_copy_them(policy):
    moved = jax.device_put(policy, jax.devices()[3])
    placed = generation.PolicyCompiler(moved).setup
    for x, y in zip(*(jax.tree.leaves(x.params) for x in (moved, placed)), strict=True):
        assert x.unsafe_buffer_pointer() == y.unsafe_buffer_pointer()
    options = {"samples": 5, "batch": 3}
    assert moved.generate(["same"] * 4, **options) == policy.generate(["same"] * 4, **options)


def test_adapters_that_a_run_left_on_a_mesh_generate(policy):
    task = tasks.TextTask([{"prompt": "q", "completion": "yes"}], chat=True)
    options = {"steps": 40, "lr": 0.03, "prompts": 2, "mesh": {"data": 2}, "progress": False}
    run = train("sft", policy.with_lora(4), task, **options)
    assert run.policy.generate(["q"], greedy=True) == [["yes"]]


def test_a_model_with_a_sample_of_its_own_is_asked_in_a_run_and_outside(policy):
    (seven,) = policy.tokenizer.ids("7")

    class Sevens(policies.LanguageModel):
        def sample(self, prompts, key, group, greedy=False):
            ones = jax.numpy.ones((len(prompts.ids), group, self.max_new_tokens))
            return Rollout(prompts, (seven * ones).astype(int), ones > 0, -ones, ones[..., 0] < 0)

    def sevens(completions):
        return [text.count("7") for text in completions]

    own, count = Sevens(**vars(policy)), policy.max_new_tokens
    assert own.generate(["a", "b"], samples=3, batch=2) == [["7" * count] * 3] * 2
    task = tasks.TextTask([{"prompt": "a"}], [sevens], held_out=[{"prompt": "b"}])
    run = train("rloo", own, task, steps=1, prompts=1, group=2, mesh={"data": 1}, progress=False)
    assert run.metrics["reward"][0] == run.held_out[-1]["reward"] == count
