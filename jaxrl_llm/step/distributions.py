"""A micro-batch's gradient when some loss terms name `logits`, `ref_logits` or `teacher_logits`.

The reference and the teacher read the same packed rows as the policy. The heads and those terms
then run on one chunk of positions at a time. Each token's weight in the loss is known beforehand,
so a chunk's gradient is taken at once, and its logits are neither kept nor made again.

Another term may mix the log-probs of a whole response, as GSPO's does. So if there is one, the
policy's head first runs alone, to find that term's slope with respect to each log-prob.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import Array

from jaxrl_llm.errors import require
from jaxrl_llm.losses.algebra import Loss, Summed, active_terms
from jaxrl_llm.policies import Policy, running
from jaxrl_llm.rollout import Prompts, Rollout, Scores
from jaxrl_llm.sampling.chunks import Chunks
from jaxrl_llm.sampling.score import heads, packed_states, positions_at_once, tempered_logits
from jaxrl_llm.sampling.softmax import categorical_scores
from jaxrl_llm.step.micro_batches import Batch, MicroBatch, Outputs

Sums = dict[int, Summed]  # of the terms that name logits, by their places in the loss
Terms = Callable[[Sequence[Array], Array, dict[str, Array]], Sums]  # of weights, mask and inputs
OtherTerms = Callable[[Outputs], Array]  # their loss, given `logp` and `entropy` `[P, G, T]`

_LOGP_OF = {"ref_logits": "ref_logp", "teacher_logits": "teacher_logp"}
_TEACHER_PROMPTS = "teacher/tokens", "teacher/mask"  # no term is given a name with "/" in it
_CPU_POSITIONS = 256  # in a chunk. More gain a CPU no speed


def with_teacher_prompts(inputs: dict[str, Any], prompts: Prompts, group: int) -> dict[str, Any]:
    """Add a teacher's own prompts to a batch's inputs, so that minibatches cut them too."""
    arrays = (jnp.repeat(x[:, None], group, 1) for x in (prompts.tokens, prompts.mask))
    return inputs | dict(zip(_TEACHER_PROMPTS, arrays, strict=True))


def without_teacher_prompts(batch: Batch) -> tuple[dict[str, Any], Prompts | None]:
    """The batch's other inputs, and any prompts that `with_teacher_prompts` added."""
    inputs = dict(batch.inputs)
    arrays = [inputs.pop(name)[:, 0] for name in _TEACHER_PROMPTS if name in inputs]
    return inputs, Prompts(batch.rollout.prompts.ids, *arrays) if arrays else None


@dataclasses.dataclass(frozen=True)
class Distributions:
    """The models whose logits a loss reads.

    Attributes:
        policy: The one that is trained.
        frozen: The others, by the input that holds their logits.
        read_by_others: Which of `logp` and `entropy` the terms that name no logits read.
    """

    policy: Any
    frozen: dict[str, Any]
    read_by_others: tuple[str, ...]

    @classmethod
    def of(cls, loss: Loss, policy: Policy, frozen: dict[str, Policy]) -> "Distributions | None":
        terms = active_terms(loss)
        if not any(term.distributions for term in terms):
            return None
        read = {name for term in terms if not term.distributions for name in term.inputs}
        return cls(policy, frozen, tuple(name for name in Scores._fields if name in read))

    @property
    def outputs(self) -> list[str]:
        """The arrays `[P, G, T]` that `gradient` gives. The frozen models' are for the metrics."""
        return [*Scores._fields, *(_LOGP_OF[name] for name in self.frozen)]

    @property
    def least_packed(self) -> Any:
        """The model that decides the micro-batches, which are packed only if all can read that."""
        return min([self.policy, *self.frozen.values()], key=running.packs)

    def zeros(
        self, terms: Terms, weights: Sequence[Array], rollout: Rollout, inputs: dict[str, Array]
    ) -> Sums:
        """The terms' sums over no tokens."""

        def on_whole_batch() -> Sums:
            if running.packs(self.policy):
                logits = jnp.zeros((*rollout.mask.shape, self.policy.vocabulary))
            else:
                logits = self.policy.token_logits(rollout)
            given = dict.fromkeys(Scores._fields, logits[..., 0])
            given |= dict.fromkeys(["logits", *self.frozen], logits)
            return terms(weights, rollout.mask, given | inputs)

        sums: Sums = optax.tree.zeros_like(jax.eval_shape(on_whole_batch))
        return sums

    def gradient(
        self, params: Any, part: MicroBatch, others: OtherTerms, terms: Terms, zeros: Sums
    ) -> tuple[Any, Sums, Outputs]:
        """The gradient of the whole loss on one micro-batch, the terms' sums, and the `outputs`."""
        if part.packed is None:
            return self._on_grid(params, part, others, terms)
        return self._on_rows(params, part, others, terms, zeros)

    def _on_grid(
        self, params: Any, part: MicroBatch, others: OtherTerms, terms: Terms
    ) -> tuple[Any, Sums, Outputs]:
        """For policies that are not packed. The micro-batch is then the only chunk."""
        rollout, (inputs, weights) = part.rollout, part.inputs
        frozen = {x: y.token_logits(_seen_by(x, part).rollout) for x, y in self.frozen.items()}

        def loss_of(params: Any) -> tuple[Array, tuple[Sums, Outputs]]:
            policy = self.policy.replace(params=params)
            scores, logits = part.scores(policy)._asdict(), policy.token_logits(rollout)
            given = _cut({"logits": logits} | frozen, logits.shape[-1])
            sums = terms(weights, rollout.mask, scores | given | inputs)
            return others(scores) + _total(sums), (sums, scores)

        grads, (sums, scores) = jax.grad(loss_of, has_aux=True)(params)
        return grads, sums, scores | _logps(frozen, rollout.tokens)

    def _on_rows(
        self, params: Any, part: MicroBatch, others: OtherTerms, terms: Terms, zeros: Sums
    ) -> tuple[Any, Sums, Outputs]:
        assert part.packed is not None
        assert part.most_targets is not None
        rows, network = len(part.packed.tokens), part.network(self.policy.replace(params=params))
        each = sum(x.config.vocab_size for x in (self.policy, *self.frozen.values()))
        most = positions_at_once(network, rows, each)
        most = most if part.device_bytes else min(most, _CPU_POSITIONS)
        chunks = Chunks.of(part.packed, part.rollout.mask.shape, part.most_targets, most)
        targets, blank = chunks.packed.targets, jnp.zeros(chunks.order.shape)

        def states_of(model: Any, part: MicroBatch) -> Array:
            assert part.packed is not None
            return chunks.from_rows(packed_states(part.network(model), part.packed, part.longest))

        def up_to_head(params: Any) -> tuple[Array, Array | None]:
            """The hidden states, and the head unless it is frozen beneath LoRA adapters."""
            policy = self.policy.replace(params=params)
            exact_head = heads(part.network(policy), rows)[1] if policy.base is None else None
            return states_of(policy, part), exact_head

        frozen_states = {x: states_of(y, _seen_by(x, part)) for x, y in self.frozen.items()}
        networks = {"logits": network} | {x: part.network(y) for x, y in self.frozen.items()}
        head = {name: heads(x, rows)[0] for name, x in networks.items()}
        (hidden, exact_head), backward = jax.vjp(up_to_head, params)

        def logits_of(name: str, states: Array, exact_head: Array | None = None) -> Array:
            """`[rows * n, V]`. On a CPU, an axis of size 1 would make sums several times slower."""
            exact_head = head[name] if exact_head is None else exact_head
            return _flat(tempered_logits(networks[name], states, head[name], exact_head))

        def by_row(outputs: Outputs) -> Outputs:
            return {name: x.reshape(rows, -1) for name, x in outputs.items()}

        def score(_: None, chunk: tuple[Array, Array]) -> tuple[None, Outputs]:
            scores = categorical_scores(logits_of("logits", chunk[0]), _flat(chunk[1]))
            return None, by_row(scores._asdict())

        slopes = {}
        if self.read_by_others:
            start = dict.fromkeys(Scores._fields, blank)
            scores = chunks.to_grid(chunks.scan(score, None, (hidden, targets), start)[1])
            every = jax.grad(others)(scores)
            slopes = {name: every[name] for name in self.read_by_others}

        def loss_of(states: Array, exact_head: Array | None, rest: Any) -> tuple[Array, Any]:
            tokens, mask, (inputs, weights), slopes = _flat(rest[1:])
            frozen = {name: logits_of(name, x) for name, x in rest[0].items()}
            logits = logits_of("logits", states, exact_head)
            scores = categorical_scores(logits, tokens)._asdict()
            given = _cut({"logits": logits} | frozen, self.policy.vocabulary)
            sums = terms([jnp.where(mask, x, 0) for x in weights], mask, scores | given | inputs)
            linear = sum((jnp.where(mask, x, 0) * scores[name]).sum() for name, x in slopes.items())
            return linear + _total(sums), (sums, by_row(scores | _logps(frozen, tokens)))

        def add(total: Any, chunk: Any) -> tuple[Any, Any]:
            gradient = jax.grad(loss_of, (0, 1), has_aux=True)
            (d_states, d_head), (sums, outputs) = gradient(chunk[0], exact_head, chunk[1:])
            return optax.tree.add(total, (d_head, sums)), (d_states, outputs)

        (d_head, sums), (d_hidden, outputs) = chunks.scan(
            add,
            (optax.tree.zeros_like(exact_head), zeros),
            (hidden, frozen_states, targets, chunks.mask, *chunks.from_grid((part.inputs, slopes))),
            (jnp.zeros_like(hidden), dict.fromkeys(self.outputs, blank)),
        )
        return backward((d_hidden, d_head))[0], sums, chunks.to_grid(outputs)


def _seen_by(name: str, part: MicroBatch) -> MicroBatch:
    return part.for_teacher if name == "teacher_logits" else part


def _flat(tree: Any) -> Any:
    return jax.tree.map(lambda x: jax.lax.collapse(x, 0, 2), tree)


def _total(sums: Sums) -> Any:
    return sum(total for total, _ in sums.values())


def _cut(logits: dict[str, Array], vocabulary: int) -> dict[str, Array]:
    """Leave out a head's padding, and any further tokens that a teacher has."""
    for name, x in logits.items():
        require(
            x.shape[-1] >= vocabulary,
            f"{name} has {x.shape[-1]} tokens and the policy {vocabulary}. Use a teacher with the "
            "same tokens.",
        )
    return {name: x[..., :vocabulary] for name, x in logits.items()}


def _logps(frozen: dict[str, Array], tokens: Array) -> Outputs:
    return {_LOGP_OF[name]: categorical_scores(x, tokens).logp for name, x in frozen.items()}
