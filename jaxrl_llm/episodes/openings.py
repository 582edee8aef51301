"""Start a batch of episodes, and make a prompt of what each group opens with."""

from typing import Any

import numpy as np

from jaxrl_llm import hosts
from jaxrl_llm.episodes.data import EpisodeData
from jaxrl_llm.episodes.episode import Episode
from jaxrl_llm.errors import require
from jaxrl_llm.policies.prompts import padded
from jaxrl_llm.rollout import Prompts
from jaxrl_llm.sampling.engine import Place
from jaxrl_llm.sampling.slots import Begun


def started(
    data: EpisodeData, ids: np.ndarray, seeds: np.ndarray, wanted: np.ndarray
) -> dict[Place, Episode]:
    """Start this host's share of the episodes for the rows `ids`, which are `[..., P]`.

    `wanted` `[..., P, G]` marks the places that get one. The hosts divide the first axis, which is
    the lanes in a sweep and otherwise the prompts.
    """
    mine = hosts.share(np.arange(len(ids)))
    return {
        place: Episode(data, int(ids[place[:-1]]), int(seeds[place[:-1]]))
        for place in np.ndindex(wanted.shape)
        if place[0] in mine and wanted[place]
    }


def tokenised(data: EpisodeData, episodes: dict[Place, Episode]) -> dict[Place, list[int]]:
    """Tokenise each episode's prompt. Equal prompts of the same row are tokenised only once."""
    known: dict[Any, list[int]] = {}
    for x in episodes.values():
        if (key := (x.id, x.prompt[-1]["content"])) not in known:
            known[key] = data.opening(x.id, x.environment).tolist()
    return {place: known[x.id, x.prompt[-1]["content"]] for place, x in episodes.items()}


def _common_start(each: list[list[int]]) -> list[int]:
    first, last = min(each), max(each)  # if these two agree on a token, so do all between them
    return first[: next((i for i, x in enumerate(first) if x != last[i]), len(first))]


def as_arrays(
    data: EpisodeData, ids: np.ndarray, group: int, opened: dict[Place, list[int]]
) -> tuple[Prompts, Begun]:
    """Build each group's shared prompt, and the tokens that each of its responses starts with.

    The episodes of a group have one seed, so they usually open with the same text. If the
    environment gives them different texts, the prompt is the prefix that they share, and the rest
    of each text becomes the first observation of its response. A place with no episode counts as
    finished.
    """
    shape, table = (*ids.shape, group, data.policy.max_new_tokens), []
    tokens, lengths = np.zeros(shape, np.int32), np.zeros(shape[:-1], np.int32)
    is_unused = np.ones(lengths.shape, bool)
    for at in np.ndindex(ids.shape):
        each = {i: opened[*at, i] for i in range(group) if (*at, i) in opened}
        shared = _common_start([*each.values()]) if each else [0]
        table.append(np.array(shared, np.int32))
        for i, whole in each.items():
            own, is_unused[*at, i] = whole[len(shared) :], False
            require(
                shared and len(own) < shape[-1],
                f"The environment opens the episodes of one group with texts that differ in "
                f"{len(own)} tokens, which max_new_tokens has no room for. Raise it, or have reset "
                "use its seed.",
            )
            tokens[*at, i, : len(own)], lengths[*at, i] = own, len(own)
    places = np.arange(ids.size).reshape(ids.shape)
    prompts = padded(table, places, data.limit, data.longest)
    prompts = prompts._replace(ids=ids.astype(np.int32))  # type: ignore[arg-type]
    zeros = np.zeros(shape, np.float32)
    arrays: Any = tokens, zeros > 0, zeros, zeros, lengths, is_unused
    return prompts, Begun(*arrays)
