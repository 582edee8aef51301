"""`join`: make one rollout of several."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxrl_llm.errors import require
from jaxrl_llm.named_inputs import INPUTS
from jaxrl_llm.rollout import Prompts, Rollout, spread


def join(*rollouts: Rollout, axis: int = 1) -> Rollout:
    """Join graded rollouts, as larger groups for the same prompts or as more groups.

    An input that only some of them have is 0, or False, in the others.

    Args:
        *rollouts: Rollouts with tokens `[P, G, T]` for P prompts, G responses to each and T tokens.
        axis: With 1, they answer the same prompts, and each group holds the responses of all. With
            0, their groups follow each other, and the smaller ones get empty places.

    Returns:
        One rollout, with the responses in the order in which they were given.

    Raises:
        InputError: If their shapes do not fit together.

    Examples:
        >>> from jaxrl_llm import Prompts, Rollout, join
        >>> prompts = Prompts(jnp.array([0]), jnp.array([[5]]), jnp.array([[True]]))
        >>> tokens, ended = jnp.array([[[1, 2]]]), jnp.array([[True]])
        >>> own = Rollout(prompts, tokens, tokens > 0, 0.0 * tokens, ended, jnp.zeros((1, 1)))
        >>> shown = own._replace(rewards=jnp.ones((1, 1))).with_inputs(expert=True)
        >>> both = join(own, shown)
        >>> print(both.total, both.inputs["expert"])
        [[0. 1.]] [[False  True]]
    """
    require(
        rollouts and all(isinstance(x, Rollout) and x.rewards is not None for x in rollouts),
        "join takes graded rollouts, as in join(own, shown) or join(*several). It was given: "
        f"{', '.join(type(x).__name__ for x in rollouts) or 'nothing'}.",
    )
    require(axis in (0, 1), f"join takes axis 0 or 1, not {axis}.")
    shapes = [x.mask.shape for x in rollouts]
    require(
        len({(shape[0] if axis else 0, shape[2]) for shape in shapes}) == 1,
        f"join cannot put rollouts of shapes {', '.join(map(str, shapes))} in the same groups. "
        "They need the same prompts and length. For groups of other prompts, give axis=0.",
    )
    parts = _alike(rollouts)
    if axis == 0:
        parts = [_with_group(x, max(shape[1] for shape in shapes)) for x in parts]
    responses = jax.tree.map(lambda *x: jnp.concatenate(x, axis), *(x[1:] for x in parts))
    joined = Rollout(parts[0].prompts, *responses)
    prompts = same_width([x.prompts for x in parts])
    if axis == 0:
        return joined._replace(prompts=jax.tree.map(lambda *x: jnp.concatenate(x), *prompts))

    # A group takes its prompt from the first rollout that has a response in it.
    used = jnp.stack([x.present.any(-1) for x in parts])
    first, groups = used.argmax(0), jnp.arange(used.shape[1])
    chosen = jax.tree.map(lambda *x: jnp.stack(x)[first, groups], *prompts)
    # Traced code cannot raise. An infinite reward is refused later, and is never trained on.
    is_mixed = (used & (jnp.stack([x.ids for x in prompts]) != chosen.ids)).any(0)
    rewards = jnp.where(is_mixed[:, None, None], jnp.inf, joined.rewards)
    return joined._replace(prompts=chosen, rewards=rewards)


def same_width(several: Sequence[Prompts]) -> list[Prompts]:
    """Pad each batch of prompts on the left, to the width of the widest."""
    width = max(x.tokens.shape[1] for x in several)

    def padded(x: Array) -> Array:
        return jnp.pad(x, ((0, 0), (width - x.shape[1], 0)))

    return [Prompts(x.ids, padded(x.tokens), padded(x.mask)) for x in several]


def _with_group(rollout: Rollout, group: int) -> Rollout:
    """The rollout with empty places added, so that each group has this many places."""
    size = rollout.mask.shape[1]
    if size == group:
        return rollout
    places = jnp.arange(group)
    return rollout.take(jnp.minimum(places, size - 1)).where(places[None] < size)


def _alike(rollouts: Sequence[Rollout]) -> list[Rollout]:
    """The rollouts with the same arrays each. What is not known of one is dropped from all."""
    unknown: dict[str, Any] = {
        name: None
        for name in ("observations", "trace_lengths", "entropy")
        if any(getattr(x, name) is None for x in rollouts)
    }
    earned = _filled(rollouts, [x.token_rewards for x in rollouts], 0)
    names = dict.fromkeys(name for x in rollouts for name in x.inputs or {})
    inputs = {
        name: _filled(
            rollouts,
            [(x.inputs or {}).get(name) for x in rollouts],
            INPUTS[name].unknown if name in INPUTS else 0,
        )
        for name in names
    }
    return [
        x._replace(
            rewards=jnp.atleast_3d(x.rewards),
            token_rewards=earned[i],
            inputs={name: each[i] for name, each in inputs.items()} or None,
            **unknown,
        )
        for i, x in enumerate(rollouts)
    ]


def _filled(rollouts: Sequence[Rollout], arrays: list[Any], absent: float) -> list[Any]:
    """Each rollout's array, with as many axes as any has, and the value `absent` if it has none."""
    known = [x for x in arrays if x is not None]
    if not known:
        return arrays
    widest = max(known, key=jnp.ndim)
    blank = functools.partial(jnp.full, (), absent, widest.dtype)
    return [
        spread(blank() if x is None else x, (*rollout.mask.shape[:2], *widest.shape[2:]))
        for rollout, x in zip(rollouts, arrays, strict=True)
    ]
