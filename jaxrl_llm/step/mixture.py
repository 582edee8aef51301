"""A task's several sources of data, as the step sees them, and the metrics of each."""

from collections.abc import Mapping, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array

from jaxrl_llm.data import source_names
from jaxrl_llm.losses.terms import Tally
from jaxrl_llm.tasks import TextTask, data_weights

TOTALS = "by_source"
"""The key of `Mixture.totals` in `Experience.sums`."""


class Mixture(struct.PyTreeNode):
    """The S sources of a task's N prompts.

    Attributes:
        source: `[N]`: the number of each prompt's source.
        names: Each source's name.
        shares: Each source's share of the prompts drawn, or None if every prompt counts equally.
    """

    source: Any
    names: tuple[str, ...] = struct.field(pytree_node=False)
    shares: tuple[float, ...] | None = struct.field(pytree_node=False, default=None)

    @classmethod
    def of(cls, task: TextTask, rows: Sequence[Mapping[str, Any]]) -> "Mixture | None":
        """For those `rows` of the task that the model can train on. None if it has one source."""
        names, shares = tuple(dict.fromkeys(source_names.of_rows(task.rows))), None
        sources = source_names.of_rows(rows)
        if task.data_weights is not None:
            by_name = data_weights.shares(task.data_weights, task.rows)
            data_weights.require_rows(by_name, sources)
            shares = tuple(by_name.values())
        if len(names) < 2:
            return None
        numbers = {name: i for i, name in enumerate(names)}
        return cls(np.array([numbers[x] for x in sources], np.int32), names, shares)

    @property
    def prefixes(self) -> list[str]:
        return [source_names.prefix(name) for name in self.names]

    def _members(self, ids: Array) -> Array:
        """`[S, P]`: whether each prompt is each source's. An id may be that of an empty trace."""
        own = jnp.asarray(self.source)[ids % len(self.source)]
        return own == jnp.arange(len(self.names))[:, None]

    def totals(self, ids: Array, present: Array, lengths: Array, rewards: Array) -> Array:
        """`[5, S]`: each source's groups, responses, tokens, known rewards and their sum.

        `present` says which places `[P, G]` hold a response, and the last two have that shape too.
        The totals of several rounds of sampling add up.
        """
        known = present & ~jnp.isnan(rewards)
        of_groups = [present.any(-1), present.sum(-1), (lengths * present).sum(-1), known.sum(-1)]
        stacked = jnp.stack([*of_groups, jnp.where(known, rewards, 0).sum(-1)], dtype=float)
        return jnp.where(self._members(ids), stacked[:, None], 0).sum(-1)

    def means(self, totals: Array, has_rewards: bool) -> dict[str, Array]:
        """The metrics of sampling. A mean is NaN for a source of which nothing was drawn."""
        groups, responses, tokens, known, rewards = totals
        found = {"share": groups / groups.sum(), "length": tokens / responses}
        if has_rewards:
            found["reward"] = rewards / known
        return {
            prefix + name: x[i]
            for i, prefix in enumerate(self.prefixes)
            for name, x in found.items()
        }

    def tallies(self, name: str, ids: Array, values: Array, where: Array) -> dict[str, Tally]:
        """Each source's tally of the `values` `[P, ...]` for which `where` is true."""
        members = self._members(ids).reshape(len(self.names), -1, *[1] * (where.ndim - 1))
        return {
            prefix + name: Tally.of(values, where & own)
            for prefix, own in zip(self.prefixes, members, strict=True)
        }
