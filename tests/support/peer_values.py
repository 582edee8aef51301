"""Print the lines of `reference_values.jsonl` for the losses on whole distributions.

    python tests/support/peer_values.py FOLDER

FOLDER holds the unzipped wheels of TRL 1.21.0 and Tunix 0.1.8. Every number comes from their code.
Neither's score centring can be called without a trainer, so those lines are cut from their files.
"""

import json
import math
import sys
import textwrap
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import MagicMock

import jax
import jax.numpy as jnp
import numpy as np
import torch

N, V, K = 4, 7, 3  # positions, tokens, and the likeliest tokens that the sampler keeps


def made_up():
    rng = np.random.default_rng(1)
    logits, other = rng.normal(size=(2, N, V)).round(2)
    sampler = np.asarray(jax.nn.log_softmax(logits + other), float).round(6)
    order = np.argsort(-sampler)
    tokens = order[np.arange(N), [0, 2, 1, 4]]  # the last is not among the likeliest
    top = {
        "top_tokens": order[:, :K],
        "top_logp": np.take_along_axis(sampler, order[:, :K], -1),
        "sampling_mask": np.zeros((N, K), bool),
        "sampler_logp": sampler[np.arange(N), tokens],
    }
    return logits, other, top | {"tokens": tokens, "advantages": np.array([1.0, -0.5, 2, -1.5])}


def between(file, first, last):
    text = file.read_text()
    start = text.rindex("\n", 0, text.index(first)) + 1
    return textwrap.dedent(text[start : text.index(last, start)])


def by_torch(function, logits):
    x = torch.tensor(logits, dtype=torch.float32, requires_grad=True)
    (loss := function(x)).backward()
    return {"loss": loss.item(), "grad_logits": x.grad.numpy()}


def divergences(logits, other):
    from trl.trainer.distillation_trainer import _chunked_divergence_loss

    def at(beta):
        given = torch.tensor(other[None]).float(), torch.eye(V), torch.eye(V), torch.ones(1, N)
        return by_torch(lambda x: _chunked_divergence_loss(x[None], *given, beta)[0], logits)

    origin = "trl 1.21 _chunked_divergence_loss"
    yield "exact-kl", "exact_kl", origin, {"ref_logits": other}, {}, at(1.0)
    for name, params, beta in (
        ("forward-kl", {"divergence": "forward_kl"}, 0.0),
        ("reverse-kl", {"divergence": "reverse_kl"}, 1.0),
        *((f"jsd-{beta}", {"beta": beta}, beta) for beta in (0.0, 0.3, 1.0)),
    ):
        yield f"distill-{name}", "distill", origin, {"teacher_logits": other}, params, at(beta)


def truncated(logits, given):
    from trl.trainer.utils import _ChunkedLogProbFunction

    allowed = np.arange(K) < np.array([[1], [3], [2], [3]])
    given = given | {
        "sampling_mask": allowed,
        "tokens": given["top_tokens"][range(N), [0, 2, 1, 0]],
    }
    del given["sampler_logp"]
    support = torch.tensor(np.where(allowed, given["top_tokens"], -1))

    def loss(x):
        head = torch.eye(V), None, torch.tensor(given["tokens"]), 1.0, 4, None, 1.0, (), support
        logp = _ChunkedLogProbFunction.apply(x, *head)[0]
        return -(torch.tensor(given["advantages"]) * logp).mean()

    origin = "trl 1.21 _ChunkedLogProbFunction with support_ids"
    yield "truncated-softmax", "truncated_softmax", origin, given, {}, by_torch(loss, logits)


def centred_by_trl(folder, logits, given):
    file = folder / "trl/trainer/async_grpo_trainer.py"
    code = between(file, "log_ratio = log_probs - old_log_probs", "        # `num_items_in_batch`")
    x = {name: torch.tensor(value) for name, value in given.items()}
    bounds = {"vllm_importance_sampling_clip_min": 0.5, "vllm_importance_sampling_clip_max": 2.0}

    def loss(logits):
        logp = logits.log_softmax(-1)
        names = {
            "self": SimpleNamespace(args=SimpleNamespace(score_centering=True, **bounds)),
            "outputs": SimpleNamespace(score_log_probs=logp.gather(-1, x["top_tokens"])[None]),
            "inputs": {"sampler_log_probs": x["top_logp"]},
            "log_probs": logp[range(N), x["tokens"]],
            "old_log_probs": x["sampler_logp"],
            "advantages": x["advantages"],
            **dict.fromkeys(("token_index", "mask_bool"), slice(None)),
            **{"torch": torch, "math": math},
        }
        exec(code, names)
        return names["per_token_loss"].mean()

    expected = {"grad_logits": by_torch(loss, logits)["grad_logits"]}
    origin = "trl 1.21 AsyncGRPOTrainer.compute_loss"
    yield "centred-masked", "score_centred", origin, given, {"low": 0.5, "high": 2.0}, expected


def centred_by_tunix(folder, logits, given):
    name = "compute_score_centering_correction"
    names = {"jax": jax, "jnp": jnp, "utils": MagicMock()}
    exec(between(folder / "tunix/rl/common.py", f"def {name}", "\n\n\n"), names)

    def loss(logits, cap):
        """REINFORCE, with the weight and the correction added as in Tunix's `grpo_loss_fn`."""
        every = jax.nn.log_softmax(logits)
        logp, head = every[np.arange(N), given["tokens"]], every[np.c_[:N], given["top_tokens"]]
        correction, _ = names[name](head, given["top_logp"], cap and "token", cap, 1e-6)
        weight = jnp.minimum(jnp.exp(logp - given["sampler_logp"]), cap) if cap else 1.0
        return (given["advantages"] * (correction - jax.lax.stop_gradient(weight) * logp)).mean()

    for id, params in (("centred", {}), ("centred-truncated", {"cap": 1.1})):
        value, grad = jax.value_and_grad(loss)(jnp.asarray(logits), params.get("cap"))
        expected = {"loss": value, "grad_logits": grad}
        yield id, "score_centred", f"tunix 0.1.8 {name}", given, params, expected


def listed(arrays):
    def rounded(x):
        return x.astype(float).round(8) if x.dtype.kind == "f" else x

    return {name: rounded(np.asarray(x)).tolist() for name, x in arrays.items()}


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    sys.path.insert(0, str(folder))
    logits, other, given = made_up()
    for id, method, origin, inputs, params, expected in (
        *divergences(logits, other),
        *truncated(logits, given),
        *centred_by_trl(folder, logits, given),
        *centred_by_tunix(folder, logits, given),
    ):
        line = {"id": id, "method": method, "origin": origin}
        line |= {"inputs": listed({"logits": logits} | inputs), "params": params}
        print(json.dumps(line | {"expected": listed(expected)}, separators=(",", ":")))
