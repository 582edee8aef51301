"""Answer every problem, for `evaluate` and for a run's held-out prompts alike."""

import dataclasses
from collections.abc import Callable, Sequence
from functools import partial
from operator import itemgetter
from typing import Any, TypeAlias

import jax
import numpy as np

from jaxrl_llm import hosts
from jaxrl_llm.episodes import player
from jaxrl_llm.episodes.data import EpisodeData
from jaxrl_llm.episodes.episode import Episode
from jaxrl_llm.episodes.player import Sampled
from jaxrl_llm.evaluation import problems
from jaxrl_llm.evaluation.responses import SCORES, rows_of
from jaxrl_llm.policies.generation import Keyed, Request, RequestDraw
from jaxrl_llm.rewards.grading import Grader
from jaxrl_llm.rollout import Prompts, Rollout
from jaxrl_llm.sampling.engine import Engine, Place
from jaxrl_llm.tasks.encoded import Encoded
from jaxrl_llm.tasks.environments import seed_of

LONG_PROMPT = 1024  # tokens
Rows: TypeAlias = list[dict[str, Any]]


def _seeds_of(data: Encoded, ids: np.ndarray) -> np.ndarray:
    """A held-out row has the same seed in every evaluation, and for every model."""
    rows = [data.rows[i] for i in ids.flat]
    seeds = [seed_of(row, *str(row["_row"]).encode()) for row in rows]
    return np.reshape(seeds, ids.shape)


@dataclasses.dataclass
class Answering:
    """Samples responses to `data`'s problems, as rows that each have the name of their problem.

    Attributes:
        grader: Grades episodes at once, while their environments still exist.
        answers_only: Whether rewards will get each response without its trace, as they do in
            training under a method that ranks pairs.
        width: Prompts are padded to at least this many tokens.
        greedy: Answers the greedy requests, in place of a program of their own.
    """

    engine: Engine
    grader: Grader
    data: Encoded
    keyed: Keyed
    answers_only: bool = False
    width: int = 1
    lanes: tuple[int, ...] = ()
    greedy: Callable[[Prompts], Rollout] | None = None

    def __post_init__(self) -> None:
        data = self.data
        seeds = _seeds_of(data, np.arange(data.size)).tolist() if data.task.environment else None
        names, self._endings = problems.of_rows(data.rows, seeds)
        self.problem_ids = [name + end for name, end in zip(names, self._endings, strict=True)]

    def answer(self, name: str, plan: Sequence[Request], number: int) -> list[Rows]:
        """Each lane's rows for the request `plan[number]`, in the order of its prompts.

        A long prompt gets a call of its own, because a cache with that much room for every prompt
        could fill the memory. In that call it is repeated once for each shard of the mesh.
        """
        request = plan[number]
        is_long = np.array([len(self.data.tokens[i]) > LONG_PROMPT for i in request.ids])
        real = np.arange(request.real_prompts)
        # Each call's ids, with the places in the request that its first rows answer.
        calls = [(np.repeat(request.ids[i], self.engine.shards), [i]) for i in real[is_long[real]]]
        if short := [*real[~is_long[real]]]:
            calls.insert(0, (np.resize(request.ids[short], len(request.ids)), short))
        found: dict[Place, dict[Any, Rows]] = {lane: {} for lane in np.ndindex(self.lanes)}
        for call, (ids, places) in enumerate(calls):
            by_lane = self._rows(name, request._replace(ids=ids), number + call * len(plan))
            for lane, by_place in found.items():
                for i, place in enumerate(places):
                    by_place[place] = by_lane[lane][i * request.group :][: request.real_group]
                    for row in by_place[place]:
                        row["problem_id"] += self._endings[request.ids[place]]
        return [[row for place in real for row in by_place[place]] for by_place in found.values()]

    def shared_out(self, name: str, plan: Sequence[Request], share: int) -> Rows:
        """A greedy row for each problem, from lanes that all have the same weights.

        Each lane answers its own `share` of the problems, and `plan` is that for the first lane's.
        """
        found, size = dict[int, dict[str, Any]](), self.data.size
        for call, request in enumerate(plan):
            ids = np.minimum(request.ids + share * np.arange(*self.lanes)[:, None], size - 1)
            for lane, rows in self._rows(name, request._replace(ids=ids), call).items():
                found |= zip(ids[lane].tolist(), rows, strict=True)
        for i, row in found.items():
            row["problem_id"] += self._endings[i]
        return [found[i] for i in range(size)]

    def sample(self, name: str, request: Request, call: int) -> Sampled:
        """The responses to one request, in the call of the sampler that is numbered `call`."""
        self.engine.check()
        data, ids = self.data, np.broadcast_to(request.ids, (*self.lanes, request.ids.shape[-1]))
        draw = RequestDraw.of(data.policy, request, self.keyed, np.full(self.lanes, call))
        prompts, seeds = data.prompts(ids, self.width), partial(_seeds_of, data)
        if request.greedy and self.greedy:
            return Sampled(self.greedy(prompts), {}, {})
        return player.respond(self.engine, name, draw, data, prompts, seeds)

    def _rows(self, name: str, request: Request, call: int) -> dict[Place, Rows]:
        data, sample = self.data, partial(self.sample, name, request, call)
        if isinstance(data, EpisodeData):
            rows = player.attempt(data, lambda: self._graded_episodes(sample(), request.greedy))
            data.resources.close()
            return rows
        rollout, options = sample().rollout, (request.greedy, self.answers_only)
        return {
            lane: rows_of(data, jax.tree.map(itemgetter(lane), rollout), *options)
            for lane in np.ndindex(self.lanes)
        }

    def _graded_episodes(self, batch: Sampled, greedy: bool) -> dict[Place, Rows]:
        """A row for each episode, with its `messages` and its scores. Each host grades its own."""

        def of_lane(lane: Place) -> Rows:
            if not (episodes := batch.episodes_of(lane)):
                return []
            rollout = batch.rollout
            part = jax.tree.map(itemgetter(lane), rollout) if lane else hosts.share(rollout)
            seen = player.completions(self.data, part, episodes, self.answers_only)
            scores, rows = self.grader.grade(seen).scores.tolist(), rows_of(self.data, part, greedy)
            return [
                row | _written(episode) | {SCORES: [None if np.isnan(x) else x for x in own]}
                for row, episode, own in zip(rows, episodes, scores, strict=True)
            ]

        lanes = list(np.ndindex(self.lanes))
        by_host = self.grader.on_each_host(lambda: {lane: of_lane(lane) for lane in lanes})
        return {lane: [row for found in by_host for row in found[lane]] for lane in lanes}


def _written(episode: Episode) -> dict[str, Any]:
    written = {"prompt": episode.prompt, "completion": episode.messages[-1]["content"]}
    if episode.environment:  # two problems may have the same text
        name = problems.with_seed(episode.prompt, episode.seed)
        written |= {"problem_id": name, "seed": episode.seed}
    return written | {"messages": episode.messages, "turns": len(episode.turn_lengths)}
