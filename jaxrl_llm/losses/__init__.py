"""Losses, which can be added and scaled: `clipped(clipping.dynamic, token_mean) + 0.01 * kl()`.

Most functions here build a `Loss`. Give it to a `Method`, or call it with arrays to get the scalar
to minimise: `loss(logp=..., old_logp=..., advantages=..., mask=...)`.

A loss computes a value for each token, and an aggregation, such as `token_mean`, gives each token
its weight in the sum. The formulas use these symbols:

- `logp` is a sampled token's log-probability under the policy being trained. `old_logp` is the same
  under the policy at the start of the step, and `ref_logp` under the reference policy.
- `r` is the probability ratio, `exp(logp - old_logp)`.
- `A` is the token's advantage.
- `sg(x)` is x with its gradient stopped.

The examples assume `import jax`, `import jax.numpy as jnp` and `from jaxrl_llm import losses`.
Their results are shown to three decimals.
"""

from jaxrl_llm.losses.aggregation import (
    seq_mean_token_mean,
    seq_mean_token_sum,
    seq_mean_token_sum_norm,
    seq_sum_token_mean,
    token_mean,
)
from jaxrl_llm.losses.algebra import Loss, per_pair, per_token
from jaxrl_llm.losses.divergences import distill, exact_kl, jsd
from jaxrl_llm.losses.preferences import bvpo, dpo, optimal_alpha, simpo, supervised
from jaxrl_llm.losses.regularisers import entropy, k1, k2, k3, kl
from jaxrl_llm.losses.sampler_corrections import score_centred, truncated_softmax
from jaxrl_llm.losses.surrogates import (
    cispo,
    clipped,
    dppo,
    gmpo,
    gspo,
    policy_gradient,
    ratio,
    sapo,
)
from jaxrl_llm.losses.token_weights import masked_importance, top_entropy, truncated_importance
from jaxrl_llm.losses.values import bounded_value, value

__all__ = [
    "Loss",
    "bounded_value",
    "bvpo",
    "cispo",
    "clipped",
    "distill",
    "dpo",
    "dppo",
    "entropy",
    "exact_kl",
    "gmpo",
    "gspo",
    "jsd",
    "k1",
    "k2",
    "k3",
    "kl",
    "masked_importance",
    "optimal_alpha",
    "per_pair",
    "per_token",
    "policy_gradient",
    "ratio",
    "sapo",
    "score_centred",
    "seq_mean_token_mean",
    "seq_mean_token_sum",
    "seq_mean_token_sum_norm",
    "seq_sum_token_mean",
    "simpo",
    "supervised",
    "token_mean",
    "top_entropy",
    "truncated_importance",
    "truncated_softmax",
    "value",
]
