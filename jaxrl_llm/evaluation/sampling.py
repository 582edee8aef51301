"""Answer every problem, for `evaluate` and for a run's held-out prompts alike."""

import contextlib
from collections.abc import Callable
from functools import partial
from operator import itemgetter
from typing import Any, TypeAlias

import jax
import numpy as np

from jaxrl_llm.episodes.data import EpisodeData
from jaxrl_llm.episodes.played import Played
from jaxrl_llm.evaluation import episodes, problems
from jaxrl_llm.evaluation.responses import Around, rows_of
from jaxrl_llm.policies.generation import Request
from jaxrl_llm.rollout import Rollout
from jaxrl_llm.tasks.encoded import Encoded

LONG_PROMPT = 1024  # tokens
Rows: TypeAlias = list[dict[str, Any]]


class Answering:
    """Turns the responses to `data`'s problems into rows, each with the name of its problem.

    With `answers_only`, rewards will get each response without its trace, as they do in training
    under a method that ranks pairs. Episodes are graded at once, inside the context manager that
    `around` returns.
    """

    def __init__(
        self, data: Encoded, answers_only: bool = False, around: Around = contextlib.nullcontext
    ) -> None:
        self._data, self._answers_only, self._around = data, answers_only, around
        names, self._endings = problems.of_rows(data)
        self.problem_ids = [name + end for name, end in zip(names, self._endings, strict=True)]

    def _rows_by_lane(self, draw: Callable[[], Any], greedy: bool) -> dict[Any, Rows]:
        data, answers_only = self._data, self._answers_only
        if isinstance(data, EpisodeData):
            rows = data.stage.attempt(
                lambda: episodes.rows_by_lane(data, draw(), greedy, answers_only, self._around)
            )
            data.stage.close()
            return rows
        rollout = jax.device_get(draw())
        return {
            lane: rows_of(data, jax.tree.map(itemgetter(lane), rollout), greedy, answers_only)
            for lane in np.ndindex(rollout.finished.shape[:-2])
        }

    def answer(
        self,
        request: Request,
        draw: Callable[[np.ndarray, int], Rollout | Played],
        lanes: tuple[int, ...] = (),
        fewest: int = 1,
    ) -> list[Rows]:
        """Generate the responses to `request`, and return each lane's rows in the prompts' order.

        `draw(ids, call)` samples responses for the rows `ids`. A long prompt gets a call of its
        own, because a cache with that much room for every prompt could fill the memory. In that
        call it is repeated `fewest` times, which is the smallest batch that the devices can divide.
        """
        is_long = np.array([len(self._data.tokens[i]) > LONG_PROMPT for i in request.ids])
        real = np.arange(request.real_prompts)
        # Each call's ids, with the places in the request that its first rows answer.
        calls = [(np.repeat(request.ids[i], fewest), [i]) for i in real[is_long[real]]]
        if short := [*real[~is_long[real]]]:
            calls.insert(0, (np.resize(request.ids[short], len(request.ids)), short))
        found: dict[Any, dict[Any, Rows]] = {lane: {} for lane in np.ndindex(lanes)}
        for call, (ids, places) in enumerate(calls):
            by_lane = self._rows_by_lane(partial(draw, ids, call), request.greedy)
            for lane, by_place in found.items():
                for i, place in enumerate(places):
                    by_place[place] = by_lane[lane][i * request.group :][: request.real_group]
                    for row in by_place[place]:
                        row["problem_id"] += self._endings[request.ids[place]]
        return [[row for place in real for row in by_place[place]] for by_place in found.values()]
