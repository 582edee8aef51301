"""The likeliest tokens that the sampler keeps, against the logits of the unpacked forward pass."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import tiny
from tiny import assert_close

from jaxrl_llm.models import layout
from jaxrl_llm.policies import running
from jaxrl_llm.sampling import token_choice
from jaxrl_llm.sampling.slots import no_top

K, G = 5, 3
# With a tensor axis, the first device has 256 of these tokens and the second has 44.
CONFIG = dataclasses.replace(tiny.CONFIG, vocab_size=300)
POLICY = tiny.language_model(CONFIG, stop_ids=tuple(range(40)), temperature=0.7)
PROMPTS = tiny.prompts([3, 4, 5], [6], [7, 8], [9, 9, 2])


def sampler(**fields):
    made = running.sampler(POLICY, PROMPTS, jax.random.key(0), G, slots=4)
    return dataclasses.replace(made, keep_top=K, **fields)


@jax.jit
def whole_logp(rollout):
    return jax.nn.log_softmax(POLICY.token_logits(rollout))


def assert_likeliest(rollout):
    logp, mask = np.asarray(whole_logp(rollout)), np.asarray(rollout.mask)
    tokens, top = (np.asarray(rollout.inputs[name]) for name in ("top_tokens", "top_logp"))
    assert np.array_equal(tokens[mask], np.argsort(-logp)[mask][:, :K])
    assert_close(top[mask], -np.sort(-logp)[mask][:, :K], 1e-4)
    assert not tokens[~mask].any()
    assert np.all(top[~mask] == np.float32(-1e30))
    is_drawn = (tokens == np.asarray(rollout.tokens)[..., None]) & mask[..., None]
    assert np.array_equal(top[is_drawn], np.asarray(rollout.logp)[is_drawn.any(-1)])
    assert 0 < is_drawn.sum() < mask.sum() < mask.size


@pytest.mark.parametrize("mesh", [{"data": 1}, {"data": 2, "tensor": 2}])
def test_the_kept_tokens_are_the_likeliest_under_the_logits_that_score_uses(mesh):
    grid = layout.make_mesh(mesh)

    @jax.jit
    def sample():
        with jax.sharding.use_abstract_mesh(grid.abstract_mesh):
            made = sampler()
            return made.rollout(made.run())

    with jax.set_mesh(grid):
        rollout = jax.device_get(sample())
    assert_likeliest(rollout)
    assert rollout.inputs["top_tokens"].max() >= 256
    drawn = np.take_along_axis(whole_logp(rollout), rollout.tokens[..., None], -1)[..., 0]
    assert_close(drawn * rollout.mask, tiny.score(POLICY, rollout).logp)


def test_begun_responses_keep_the_likeliest_tokens_of_their_earlier_positions():
    made = sampler(packs_begun=True)
    first = jax.device_get(jax.jit(lambda: made.rollout(made.run()))())
    begun = tiny.cut(first, np.minimum(first.mask.sum(-1), 2))
    early, blank = np.asarray(begun.mask)[..., None], no_top(first.mask.shape, K)
    begun = begun._replace(top={k: np.where(early, x, blank[k]) for k, x in first.inputs.items()})
    second = jax.device_get(jax.jit(lambda: made.rollout(made.advance(made.start(begun))))())
    assert_likeliest(second)
    assert (second.mask.sum(-1) > 2).any()


def test_equal_logits_and_more_tokens_than_a_device_has_do_not_depend_on_the_mesh():
    logits = jnp.tile(jnp.array([0.0, 2.0, 1.0, 2.0]), (1, 2, 64))
    with jax.set_mesh(layout.make_mesh({"tensor": 2})):
        part = token_choice.Part.on_mesh(256)
        find = layout.on_each_device(
            lambda x: token_choice.likeliest(x, 200, part), (layout.HEADS,), layout.ROWS
        )
        found = jax.jit(find)(np.asarray(logits))
    assert np.array_equal(found["top_tokens"], np.argsort(-logits, stable=True)[..., :200])
