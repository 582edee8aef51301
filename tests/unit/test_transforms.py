"""The formulas under JAX's transformations, against the same formulas called plainly."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P
from tiny import assert_close

from jaxrl_llm import advantages, clipping, losses

RNG = np.random.default_rng(0)
REWARDS = RNG.uniform(size=(8, 4, 2)).astype("f")
MASK = np.arange(5) < RNG.integers(0, 6, (8, 4, 1))
LOGP, OLD = -RNG.exponential(size=(2, 8, 4, 5)).astype("f")
IDS = np.array([0, 1, 2, 0, 3, 1, 0, 4])
DATA = {"r": REWARDS, "mask": MASK, "logp": LOGP, "old": OLD, "ids": IDS}


def sas(x, h, axis):
    smoothed = advantages.sas(window=1 + 4 * h, axis_name=axis)
    return smoothed.update(x["r"], smoothed.init(5), x["ids"])[0]


def gradient(build):
    def run(x, h, axis):
        given = {"old_logp": x["old"], "ref_logp": x["old"], "advantages": x["r"][..., 0] - 0.5}
        loss = partial(build(h), mask=x["mask"], axis_name=axis, **given)
        return jax.grad(lambda logp: loss(logp=logp))(x["logp"])

    return run


def clipped_with(aggregation):
    def build(h):
        bounds = partial(clipping.dynamic, eps_high=h)
        return losses.clipped(bounds, aggregation, dual_clip=1 + 4 * h) + h * losses.kl()

    return gradient(build)


AGGREGATIONS = [name for name in losses.__all__ if "token_" in name]
# Each takes the data, a hyperparameter and the name of the device axis.
FORMULAS = {
    "reinforce": lambda x, h, axis: advantages.reinforce(x["r"]),
    "remax": lambda x, h, axis: advantages.remax(x["r"], x["r"][:, 0]),
    "rloo": lambda x, h, axis: advantages.rloo(x["r"]),
    "dr_grpo": lambda x, h, axis: advantages.dr_grpo(x["r"]),
    "grpo": lambda x, h, axis: advantages.grpo(x["r"], eps=h),
    "mo_grpo": lambda x, h, axis: advantages.mo_grpo(x["r"], weights=[h, 1]),
    "bnpo": lambda x, h, axis: advantages.bnpo(x["r"], reward_max=1 + h, axis_name=axis),
    "sas": sas,
    "gdpo": lambda x, h, axis: advantages.gdpo(x["r"], x["mask"], eps=h, axis_name=axis),
    "pp": lambda x, h, axis: advantages.reinforce_pp(x["r"], x["mask"], gamma=h, axis_name=axis),
    "ppb": lambda x, h, axis: advantages.reinforce_pp_baseline(x["r"], x["mask"], axis_name=axis),
    "fixed": lambda x, h, axis: clipping.fixed(x["old"], h, h),
    "dynamic": lambda x, h, axis: clipping.dynamic(x["old"], h, h),
    "dppo_tv": lambda x, h, axis: clipping.dppo(x["old"], h),
    "dppo_kl": lambda x, h, axis: clipping.dppo(x["old"], h, "kl"),
    **{f"loss_{name}": clipped_with(getattr(losses, name)) for name in AGGREGATIONS},
    "loss_gspo": gradient(lambda h: losses.gspo(eps_high=h)),
    "loss_cispo": gradient(lambda h: losses.cispo(eps_high=h)),
    "loss_dppo": gradient(lambda h: losses.dppo(delta=h / 4, max_ratio=1 + h)),
}
each_formula = pytest.mark.parametrize("name", FORMULAS)


@each_formula
def test_vmap_over_a_hyperparameter(name):
    run = partial(FORMULAS[name], DATA, axis=None)
    together = jax.jit(jax.vmap(run))(jnp.array([0.25, 0.5]))
    for i, h in enumerate([0.25, 0.5]):
        alone = jax.jit(partial(run, h))()
        assert_close(jax.tree.map(lambda x, i=i: x[i], together), alone, 1e-4)


@each_formula
def test_pmap_and_shard_map_match_one_device(name):
    wanted = jax.jit(partial(FORMULAS[name], h=0.5, axis=None))(DATA)
    run, count = partial(FORMULAS[name], h=0.5, axis="d"), min(4, jax.device_count())
    mesh = Mesh(np.array(jax.devices()[:count]), "d")
    sharded = jax.shard_map(run, mesh=mesh, in_specs=P("d"), out_specs=P("d"))
    assert_close(jax.jit(sharded)(DATA), wanted, 1e-4)
    mapped = jax.pmap(run, "d")(jax.tree.map(lambda x: x.reshape(count, -1, *x.shape[1:]), DATA))
    assert_close(jax.tree.map(lambda x: np.concatenate(np.asarray(x)), mapped), wanted, 1e-4)


@pytest.mark.parametrize("name", [name for name in FORMULAS if not name.startswith("loss")])
def test_advantages_and_bounds_carry_no_gradient(name):
    def summed(inputs):
        return sum((x**2).sum() for x in jax.tree.leaves(FORMULAS[name](DATA | inputs, 0.5, None)))

    grads = jax.jit(jax.grad(summed))({"r": np.round(REWARDS), "old": OLD})
    assert all(np.all(x == 0) for x in grads.values())
