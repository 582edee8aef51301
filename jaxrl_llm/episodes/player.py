"""Have the engine answer a text task's prompts, with single responses or with whole episodes.

Training, held-out scoring and evaluation all come here. In an episode, a response whose turn has
ended waits while a thread runs its tools, and the other responses go on decoding. Each host plays a
share of the episodes.
"""

import concurrent.futures
import itertools
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple, TypeVar

import numpy as np

from jaxrl_llm import hosts
from jaxrl_llm.episodes import openings
from jaxrl_llm.episodes.data import EpisodeData
from jaxrl_llm.episodes.episode import COUNTS, Episode
from jaxrl_llm.rewards.grading import Completion
from jaxrl_llm.rollout import Prompts, Rollout
from jaxrl_llm.sampling.engine import TURN_SECONDS, Draw, Engine, Meanwhile, Place
from jaxrl_llm.sampling.slots import Begun
from jaxrl_llm.tasks.encoded import Encoded

T = TypeVar("T")


class Sampled(NamedTuple):
    """A batch of responses, on the host and not yet graded."""

    rollout: Rollout
    metrics: dict[str, Any]
    episodes: dict[Place, Episode]  # this host's, and none if the responses are single ones

    def episodes_of(self, lane: Place) -> list[Episode]:
        return [x for place, x in self.episodes.items() if place[:-2] == lane]


def respond(
    engine: Engine,
    name: str,
    draw: Draw,
    data: Encoded,
    prompts: Prompts,
    seeds: Callable[[np.ndarray], np.ndarray],
    *,
    begun: Begun | None = None,
    meanwhile: Meanwhile | None = None,
    when_idle: Callable[[], Any] = lambda: None,
) -> Sampled:
    """Sample a group of responses to each of `prompts`, which are rows of `data`.

    Single responses take `begun` and `meanwhile`, as in `Engine.sample`. Episodes take
    `seeds(prompts.ids)` for their environments, and call `when_idle` whenever they leave the
    devices with nothing to do. The environments stay open for the rewards, until the next batch or
    `data.resources.close`. No episode is played at a place that `begun` marks as finished.
    """
    if not isinstance(data, EpisodeData):
        return Sampled(*engine.sample(name, draw, prompts, begun=begun, meanwhile=meanwhile), {})
    ids = np.asarray(prompts.ids)
    wanted = np.logical_not(begun.finished) if begun else np.ones((*ids.shape, draw.group), bool)
    play = partial(_play, engine, name, draw, data, ids, seeds(ids), wanted, when_idle)
    return attempt(data, play)


def attempt(data: Encoded, work: Callable[[], T]) -> T:
    """Call `work`, which samples and may grade. With episodes, see `EpisodeResources.attempt`."""
    return data.resources.attempt(work) if isinstance(data, EpisodeData) else work()


def completions(
    data: Encoded,
    rollout: Rollout,
    episodes: Sequence[Episode],
    answers_only: bool,
    wanted: np.ndarray | None = None,
) -> list[Completion]:
    """What the rewards are to see of one lane's `rollout`, and of its `episodes` if it has any.

    `wanted` `[P, G]` marks the places that hold a response, if not all do.
    """
    # An episode keeps all its ids, in which a reward for each turn has its place.
    whole = data.completions(rollout, answers_only and not episodes)
    if wanted is not None:
        whole = list(itertools.compress(whole, wanted.flat))
    if not episodes:
        return whole
    bare = answers_only and data.has_traces
    return [episode.as_completion(x, bare) for episode, x in zip(episodes, whole, strict=True)]


def _play(
    engine: Engine,
    name: str,
    draw: Draw,
    data: EpisodeData,
    ids: np.ndarray,
    seeds: np.ndarray,
    wanted: np.ndarray,
    when_idle: Callable[[], Any],
) -> Sampled:
    data.resources.close()
    engine.check()
    with hosts.together(), engine.interruptible():
        episodes = openings.started(data, ids, seeds, wanted)
        opened = openings.tokenised(data, episodes)
    prompts, begun = openings.as_arrays(data, ids, draw.group, _of_all_hosts(opened))
    for place, episode in episodes.items():
        episode.length = int(begun.length[place])

    rollout, metrics = engine.sample(
        f"{name} for episodes after {prompts.tokens.shape[-1]} tokens",
        draw.replace(pause=True, turn_length=data.task.max_turn_tokens),
        prompts,
        begun=begun,
        turns=_ThreadedTurns(episodes, when_idle),
    )

    outcomes = _of_all_hosts({at: (x.finished, x.counts) for at, x in episodes.items()})
    ordered, each = [outcomes[at] for at in sorted(outcomes)], np.zeros(wanted.shape, np.float32)
    for count in COUNTS:
        each[wanted] = [counts[count] for _, counts in ordered]
        metrics[count] = each.sum((-2, -1)) / np.float32(np.maximum(wanted.sum((-2, -1)), 1))
    for failures in hosts.gather([x.failures for x in episodes.values()]):
        data.resources.note_failures(failures)
    finished: Any = np.zeros_like(wanted)
    finished[wanted] = [has_finished for has_finished, _ in ordered]
    return Sampled(rollout._replace(finished=finished), metrics, episodes)


def _of_all_hosts(mine: dict[Place, Any]) -> dict[Place, Any]:
    return {place: x for found in hosts.gather(mine) for place, x in found.items()}


class _ThreadedTurns:
    """The engine's `Turns`: this host's episodes, and the threads that are answering them."""

    def __init__(self, episodes: dict[Place, Episode], when_idle: Callable[[], Any]) -> None:
        self._open, self.when_idle = dict(episodes), when_idle
        self._answers: dict[Place, concurrent.futures.Future[Any]] = {}
        self._closings: list[concurrent.futures.Future[None]] = []

    def answer(self, waiting: Any, is_idle: bool) -> dict[Place, list[int]]:
        self._begin(*waiting)
        if is_idle:  # wait for an answer, but only briefly, so that the run can be stopped
            pending = self._answers.values() if self._open else self._closings
            concurrent.futures.wait(pending, TURN_SECONDS, "FIRST_COMPLETED")
        return self._observations()

    @property
    def are_over(self) -> bool:
        return not (self._open or self._closings)

    def _begin(self, tokens: np.ndarray, lengths: np.ndarray, stopped: np.ndarray) -> None:
        """Start a thread to answer each newly ended turn."""
        for place, episode in self._open.items():
            if lengths[place] > episode.length:
                reply = tokens[place][episode.length : lengths[place]].tolist()
                episode.hear(reply, bool(stopped[place]))
                self._answers[place] = episode.thread.start(episode.answer)

    def _observations(self) -> dict[Place, list[int]]:
        """Return the tokenised answers that are ready, and raise any error of an environment."""
        found = {}
        for place in [place for place, answer in self._answers.items() if answer.done()]:
            found[place] = self._open[place].observe(self._answers.pop(place).result())
            if not found[place]:
                episode = self._open.pop(place)
                self._closings.append(episode.thread.start(episode.close))
        for closing in [x for x in self._closings if x.done()]:
            closing.result()
            self._closings.remove(closing)
        return found
