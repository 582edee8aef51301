"""Worked cases computed in float64. Each one's `origin` names the code or formula behind it.

Those that have `logits` were computed in float32, by `tests/support/peer_values.py`.
"""

import json
from functools import partial
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxrl_llm import advantages, clipping, diagnostics, losses

LINES = Path(__file__).with_name("reference_values.jsonl").read_text().splitlines()
CASES = [json.loads(line) for line in LINES]


def plain(name):
    return lambda inputs, params: {"advantages": getattr(advantages, name)(**inputs, **params)}


def whitened(name):
    def run(inputs, params):
        rewards, mask = inputs["rewards"], inputs["mask"]
        result = getattr(advantages, name)(rewards, mask.reshape(*rewards.shape[:2], -1), **params)
        return {"token_advantages": result.reshape(mask.shape)}

    return run


def reinforce_pp(inputs, params):
    token_rewards, mask = inputs["token_rewards"], inputs["mask"]
    # The outcome is the whole number on the last token; the rest is a penalty on every token.
    outcome = jnp.round(token_rewards)
    result = advantages.reinforce_pp(
        outcome.sum(-1)[None], mask[None], token_penalty=(outcome - token_rewards)[None], **params
    )
    returns = advantages.reward_to_go(token_rewards, mask, **params)
    return {"token_advantages": result[0], "returns": returns}


def bnpo(inputs, params):
    alpha, beta = params.pop("fixed_alpha_beta") or (None, None)
    fit = advantages.bnpo_fit(**inputs, **params, alpha=alpha, beta=beta)
    result = advantages.bnpo(**inputs, **params, alpha=alpha, beta=beta)
    return {"advantages": result, "alpha": fit.alpha.squeeze(), "beta": fit.beta.squeeze()}


def sas(inputs, params):
    smoothed, steps = advantages.sas(**params), []
    state = smoothed.init(3)
    for rewards, ids in zip(inputs["reward_visits"], inputs["prompt_ids"], strict=True):
        result, state = smoothed.update(rewards, state, ids)
        steps.append([result, state.visits[ids], state.mean[ids], state.variance[ids]])
    names = ("advantages", "visit_count", "running_mean", "running_var")
    return dict(zip(names, map(jnp.stack, zip(*steps, strict=True)), strict=True))


def bounds_of(params):
    kind, low, high = params.pop("bounds"), params.pop("eps_low"), params.pop("eps_high")
    if kind == "dppo_tv":
        return partial(clipping.dppo, delta=high)
    if kind == "dcpo":
        cap = params.pop("max_ratio")
        return partial(clipping.dynamic, eps_low=low, eps_high=high, max_ratio=cap)
    return partial(clipping.fixed, eps_low=low, eps_high=high)


def clip_bounds(inputs, params):
    lower, upper = bounds_of(params)(jnp.log(inputs["old_prob"]))
    return {"lower": lower, "upper": upper}


def clipped(**params):
    loss = losses.clipped(bounds_of(params), params["aggregation"], dual_clip=params["dual_clip"])
    if "kl_coef" in params:
        return loss + params["kl_coef"] * losses.kl(params["kl_estimator"])
    return loss


def loss_case(build):
    def run(inputs, params):
        if "aggregation" in params:
            params["aggregation"] = getattr(losses, params["aggregation"])
        if "norm_length" in params:
            length = params.pop("norm_length")
            params["aggregation"] = partial(params["aggregation"], norm_length=length)
        loss, logp = build(**params), inputs.pop("logp")
        value, grad = jax.value_and_grad(lambda x: loss(logp=x, **inputs))(logp)
        metrics = {"dual_clip_fraction": 0.0} | loss.metrics(logp=logp, **inputs)
        return {"loss": value, "grad_logp": grad, **metrics}

    return run


def kl(inputs, params):
    name, logp = params["kl_estimator"], inputs.pop("logp")
    summed = losses.kl(name, aggregation=lambda mask: mask)
    return {
        "token_kl": getattr(losses, name)(logp, inputs["ref_logp"]) * inputs["mask"],
        "grad_logp": jax.grad(lambda x: summed(logp=x, **inputs))(logp),
    }


def gae(inputs, params):
    token_rewards, values, mask = (inputs[x][None] for x in ("token_rewards", "values", "mask"))
    outcome, kappa = jnp.round(token_rewards), params["length_alpha"]
    lam = params["lambda_policy"] if kappa is None else advantages.adaptive_lambda(mask, kappa)
    given = outcome.sum(-1), mask, values
    options = {"gamma": params["gamma"], "token_penalty": outcome - token_rewards}
    result = advantages.gae(*given, lam=lam, whitened=params["whiten_advantages"], **options)
    returns = advantages.lambda_returns(*given, lam=params["lambda_value"], **options)
    return {"token_advantages": result[0], "returns": returns[0], "lambdas": jnp.squeeze(lam)}


def bounded_value(inputs, params):
    bound = jax.vmap(jax.value_and_grad(partial(losses.bounded_value, **params)))
    return dict(zip(("values", "grad_value_logits"), bound(inputs["value_logits"]), strict=True))


def value_loss(inputs, params):
    loss = losses.value(getattr(losses, params["aggregation"]), clip=params["value_clip"])
    values = inputs.pop("values")
    value, grad = jax.value_and_grad(lambda x: loss(values=x, **inputs))(values)
    return {"loss": value, "grad_values": grad}


def on_pairs(build):
    """Each response's summed log-prob is spread evenly over its tokens."""

    def run(inputs, params):
        kinds = ["", "empty_"] if "empty_chosen_logp" in inputs else [""]

        def arrays(sums):
            def pairs(name, default):
                sides = [[sums.get(k + name.format(x), default) for x in SIDES] for k in kinds]
                return jnp.concatenate([jnp.stack(two, -1) for two in sides])[..., None]

            lengths = pairs("{}_lengths", jnp.array([3, 5, 1]))
            given = {"logp": pairs("{}_logp", None), "ref_logp": pairs("ref_{}_logp", jnp.ones(3))}
            thinking = jnp.broadcast_to(jnp.arange(len(lengths))[:, None] < 3, lengths.shape[:2])
            spread = {name: jnp.repeat(x / lengths, 25, -1) for name, x in given.items()}
            return {"mask": jnp.arange(25) < lengths, "thinking": thinking, **spread}

        loss = build(**params)
        value, grads = jax.value_and_grad(lambda x: loss(**arrays(x)), allow_int=True)(inputs)
        metrics = {k.replace("/", "_"): x for k, x in loss.metrics(**arrays(inputs)).items()}
        return {"loss": value, **metrics, **{f"grad_{k}": grads[k] for k in grads if "logp" in k}}

    return run


SIDES = ("chosen", "rejected")


def on_logits(build):
    def run(inputs, params):
        loss, logits = build(**params), inputs.pop("logits")

        def of(logits):
            tokens = inputs.get("tokens", jnp.zeros(len(logits), int))
            logp = jax.nn.log_softmax(logits)[jnp.arange(len(logits)), tokens]
            return loss(logits=logits, logp=logp, mask=tokens >= 0, **inputs)

        return dict(zip(("loss", "grad_logits"), jax.value_and_grad(of)(logits), strict=True))

    return run


def centred(cap=None, **bounds):
    weight = losses.masked_importance(**bounds) if bounds else None
    weight = weight if cap is None else losses.truncated_importance(cap)
    return losses.score_centred(losses.policy_gradient(losses.token_mean), weight)


RUNNERS = {
    "exact_kl": on_logits(partial(losses.kl, "exact")),
    "distill": on_logits(losses.distill),
    "score_centred": on_logits(centred),
    "truncated_softmax": on_logits(
        lambda: losses.truncated_softmax(losses.policy_gradient(losses.token_mean))
    ),
    **{function.__name__: function for function in (gae, bounded_value, value_loss)},
    **{name: on_pairs(getattr(losses, name)) for name in ("dpo", "simpo", "bvpo")},
    "explained_variance": lambda x, _: {"explained_variance": diagnostics.explained_variance(**x)},
    "bvpo_optimal_alpha": lambda x, _: dict(
        zip(("alpha", "mse"), losses.optimal_alpha(**x), strict=True)
    ),
    **{name: plain(name) for name in ("reinforce", "remax", "rloo", "grpo", "dr_grpo", "mo_grpo")},
    **{name: whitened(name) for name in ("reinforce_pp_baseline", "gdpo")},
    **{function.__name__: function for function in (reinforce_pp, bnpo, sas, clip_bounds, kl)},
    "dynamic_sampling": lambda inputs, _: {"keep": advantages.untied(**inputs)},
    "overlong_penalty": lambda x, params: {"penalty": advantages.overlong_penalty(**x, **params)},
    "pg_loss": loss_case(losses.policy_gradient),
    "clipped_loss": loss_case(clipped),
    "dppo_loss": loss_case(losses.dppo),
    "gspo_loss": loss_case(losses.gspo),
    "cispo_loss": loss_case(losses.cispo),
}


@pytest.mark.parametrize("double", [False, True], ids=["float32", "float64"])
@pytest.mark.parametrize("case", CASES, ids=[case["id"] for case in CASES])
def test_reference_value(case, double):
    """Every numeric hyperparameter is an argument of the compiled function, and so a tracer."""
    numbers = {k: v for k, v in case["params"].items() if type(v) in (int, float, list)}
    with jax.enable_x64(double):
        inputs = {name: jnp.array(value) for name, value in case["inputs"].items()}
        run = jax.jit(lambda x, traced: RUNNERS[case["method"]](x, case["params"] | traced))
        got = run(inputs, numbers)
    relative, absolute = (1e-6, 1e-6) if double else (1e-4, 1e-5)
    for name, wanted in case["expected"].items():
        assert np.shape(got[name]) == np.shape(wanted), name
        np.testing.assert_allclose(got[name], wanted, relative, absolute, err_msg=name)
