"""Gradient descent on a rollout, for the policy and the critic alike."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import Array

from jaxrl_llm import _by_name
from jaxrl_llm._stats import Number, global_norm
from jaxrl_llm.losses import Loss, algebra, truncated_importance
from jaxrl_llm.losses.algebra import Summed
from jaxrl_llm.losses.terms import Tally
from jaxrl_llm.method import Method
from jaxrl_llm.models import layout
from jaxrl_llm.policies import Policy
from jaxrl_llm.step.distributions import Distributions, without_teacher_prompts
from jaxrl_llm.step.metrics import Metrics, of_tallies
from jaxrl_llm.step.micro_batches import Batch, MicroBatch, Outputs, fold
from jaxrl_llm.step.sizes import Sizes, ceil_div
from jaxrl_llm.step.state import State, Use


def minibatches(method: Method, state: State, groups: int) -> Array:
    """Deal a rollout's groups into minibatches. Each epoch uses every group once.

    Returns indices `[updates, size]`, with a row for each optimiser step. If the groups do not
    divide evenly, the spare places hold an index past the end, which `Batch.take` masks.
    """
    count = min(method.minibatches, groups)
    size = ceil_div(groups, count)

    def deal(key: Array) -> Array:
        order = jax.random.permutation(key, groups) if count > 1 else jnp.arange(groups)
        padded = jnp.pad(order, (0, count * size - groups), constant_values=groups)
        return padded.reshape(size, count).T

    keys = jax.random.split(state.key(Use.SHUFFLE, state.step), method.epochs)
    return jax.vmap(deal)(keys).reshape(-1, size)


@dataclasses.dataclass(frozen=True)
class Objective:
    """A loss on the outputs of a network, with the means to take its gradient and descend it.

    Attributes:
        loss: The loss to minimise.
        policy: Gives the network's architecture and the limit on a response's length.
        sizes: How a minibatch is cut into micro-batches.
        shared: The loss's inputs that are the same for every token, such as `step`.
        forward: Runs the network. `forward(params, micro_batch)` gives arrays `[P, G, T]` by name.
        outputs: The names of those arrays, such as `logp` and `entropy`.
        recorded: Gives the same arrays as they were at the start of the step, or None if they are
            not known. If they are, a response that cannot change the gradient is not run through
            the network, and these values stand in for its outputs in the loss and the metrics.
        watch: Gives extra metrics, from the outputs, the batch and the mask of the tokens that were
            run.
        importance_cap: If set, correct for tokens that older weights drew, without a separate pass
            for `old_logp`. In a step's only update, the network's own log-probs are `old_logp`.
            Each token's loss is multiplied by its importance weight, truncated at this cap.
        distributions: If any term names logits, this runs the networks in place of `forward`.
    """

    loss: Loss
    policy: Policy
    sizes: Sizes
    shared: dict[str, Any]
    forward: Callable[[Any, MicroBatch], Outputs]
    outputs: Sequence[str]
    recorded: Callable[[Batch], Outputs | None] = lambda batch: None
    watch: Callable[[Outputs, Batch, Array], dict[str, Tally]] = lambda *seen: {}
    importance_cap: Number | None = None
    distributions: Distributions | None = None

    def descend(
        self,
        optimizer: optax.GradientTransformation,
        start: tuple[Any, Any],
        batch: Batch,
        updates: Array,
        norm_limit: Number,
        apply: Array | bool = True,
    ) -> tuple[tuple[Any, Any], Metrics]:
        """Take one optimiser step on each minibatch. Each row of `updates` lists one's groups.

        `start` is the pair of the parameters and the optimiser's state. Returns that pair after the
        last step, and metrics averaged over the steps. A step is skipped if its gradient is not
        finite, its minibatch is empty or `apply` is false. A gradient counts as not finite if its
        square overflows after `optimizer` has clipped it to `norm_limit`.
        """

        def update(before: tuple[Any, Any], groups: Array) -> tuple[tuple[Any, Any], Any]:
            minibatch = batch.take(groups)
            grads, loss, tallies = self.gradient(before[0], minibatch, wanted=apply)

            def step(params: Any, moments: Any) -> tuple[Any, Any]:
                changes, moments = optimizer.update(grads, moments, params)
                return optax.apply_updates(params, changes), moments

            norm, filled = global_norm(grads), minibatch.rollout.mask.any()
            finite = jnp.isfinite(norm) & jnp.isfinite(jnp.minimum(norm, norm_limit) ** 2)
            # With `where`, the compiler would copy the weights and the moments.
            after = jax.lax.cond(finite & filled & apply, step, lambda *same: same, *before)
            return after, (loss, norm, finite, filled, tallies)

        end, (losses, norms, finite, filled, tallies) = jax.lax.scan(update, start, updates)
        count = jnp.maximum(filled.sum(), 1)
        return end, {
            "loss": losses.sum() / count,
            "grad_norm": norms.sum() / count,
            "skipped_updates": (~finite).sum(),
            **of_tallies(tallies),
        }

    def weights(self, batch: Batch) -> list[Array]:
        """Each loss term's weight on each token, such as 1 over the number of tokens.

        The denominators count the whole of `batch`, so the micro-batches' gradients simply add up.
        """
        length = self.policy.max_new_tokens
        return self.loss.weights(batch.rollout.mask, norm_length=length, **batch.inputs)

    def _corrected(
        self, weights: Sequence[Array], mask: Array, inputs: dict[str, Array]
    ) -> tuple[Sequence[Array], Array, dict[str, Array]]:
        """The same three, with any importance weights applied."""
        if self.importance_cap is not None:
            inputs = inputs | {"old_logp": jax.lax.stop_gradient(inputs["logp"])}
            factor = _by_name.call(truncated_importance(self.importance_cap), inputs)
            weights = [jnp.where(mask, factor * weight, 0) for weight in weights]
        return weights, mask, inputs

    def _evaluate(
        self,
        weights: Sequence[Array],
        mask: Array,
        inputs: dict[str, Array],
        known: dict[int, Summed],
    ) -> Summed:
        """The loss on the tokens in `mask`, and the terms' metrics. `known` terms are not run."""
        given = self._corrected(weights, mask, inputs)
        return algebra.evaluate(self.loss, *given, self.shared, known)

    def _of_distributions(
        self, weights: Sequence[Array], mask: Array, inputs: dict[str, Array]
    ) -> dict[int, Summed]:
        given = self._corrected(weights, mask, inputs)
        return algebra.of_distributions(self.loss, *given, self.shared)

    def gradient(
        self,
        params: Any,
        batch: Batch,
        weights: Sequence[Array] | None = None,
        wanted: Array | bool = True,
    ) -> tuple[Any, Array, dict[str, Tally]]:
        """The loss's gradient on one minibatch, summed over its micro-batches.

        Returns the gradient, the loss and its metrics. `weights` replaces `self.weights(batch)`.
        `wanted` is false while a critic warms up. If the outputs were `recorded`, the network is
        then not run at all and the gradient is 0.
        """

        whole, weights = self.distributions, weights or self.weights(batch)
        rollout, (inputs, teacher_prompts) = batch.rollout, without_teacher_prompts(batch)
        # The terms that name logits cannot be run again afterwards, so their results are summed.
        zeros = whole.zeros(self._of_distributions, weights, rollout, inputs) if whole else {}

        def accumulate(total: Any, part: MicroBatch) -> tuple[Any, Outputs]:
            inputs, weights = part.inputs

            def of_outputs(outputs: Outputs) -> Array:
                return self._evaluate(weights, part.rollout.mask, outputs | inputs, zeros)[0]

            def loss_of(params: Any) -> tuple[Array, Outputs]:
                outputs = self.forward(params, part)
                return of_outputs(outputs), outputs

            if whole:
                grads, sums, outputs = whole.gradient(
                    params, part, of_outputs, self._of_distributions, zeros
                )
            else:
                (grads, outputs), sums = jax.grad(loss_of, has_aux=True)(params), {}
            return layout.as_weights(optax.tree.add(total, (grads, sums))), outputs

        run, recorded = rollout.mask, self.recorded(batch)
        if recorded:
            run &= algebra.has_gradient(self.loss, weights, inputs) & wanted
        (grads, known), outputs, fill = fold(
            accumulate,
            (optax.tree.zeros_like(params), zeros),
            whole.outputs if whole else self.outputs,
            whole.least_packed if whole else self.policy,
            Batch(rollout._replace(mask=run), (inputs, weights)),
            self.sizes,
            algebra.is_pairwise(self.loss) or self.sizes.whole_groups,
            teacher_prompts,
            keep_repeats=whole is not None,
        )
        if recorded:
            outputs |= optax.tree.where(run, {name: outputs[name] for name in recorded}, recorded)
        loss, tallies = self._evaluate(weights, rollout.mask, outputs | inputs, known)
        if fill is not None:
            tallies["usage/micro_batch_fill"] = Tally(*fill)
        return grads, loss, tallies | self.watch(outputs, batch, run)
