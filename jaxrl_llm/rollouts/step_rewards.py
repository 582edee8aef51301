"""Give a step's responses their rewards, with each host grading its own share of them."""

import collections
from collections.abc import Callable
from operator import itemgetter
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxrl_llm import hosts
from jaxrl_llm.episodes.player import Sampled
from jaxrl_llm.rewards import by_token
from jaxrl_llm.rewards.calling import names_of
from jaxrl_llm.rewards.final_answers import text_of
from jaxrl_llm.rewards.grading import Completion, Grader, Lists, mean_score
from jaxrl_llm.rollout import Rollout
from jaxrl_llm.rollouts.compiler import RunCompiler
from jaxrl_llm.rollouts.samples import GradedBatch, SampleLog
from jaxrl_llm.rollouts.scores import RoundScores
from jaxrl_llm.rollouts.source import stacked
from jaxrl_llm.sampling.engine import Place, beside
from jaxrl_llm.step.setup import Needs
from jaxrl_llm.tasks.encoded import Encoded
from jaxrl_llm.tasks.environments import is_own_reward


class _HostShare(NamedTuple):
    """What one host found for some groups of one lane."""

    scores: np.ndarray  # [P, G, rewards and monitors]
    rewards: np.ndarray
    token_rewards: np.ndarray | None
    trace_lengths: Any
    log: dict[str, "_Noted"]


def places_rewards(needs: Needs) -> bool:
    """Whether the method reads which tokens earned a reward."""
    return "token_rewards" in needs.inputs and not needs.pairs


class _Noted(NamedTuple):
    """A value that a reward has logged, or a monitor's mean."""

    value: Any
    responses: int  # that it describes
    rank: int  # as in `EngineCall.rank`


class StepRewards:
    """Grades the batches of one step, and keeps what the rewards and the monitors log.

    Each batch takes `begin`, perhaps `grade_ended` a few times, and then `grade`. `step` counts
    each lane's finished steps, of `steps` in all.
    """

    def __init__(
        self, grader: Grader, compiler: RunCompiler, data: Encoded, step: Any, steps: int
    ) -> None:
        self._grader, self._data = grader, data
        self._setup, self._progress = compiler.setup, compiler.progress
        self._lanes, self._when = step.shape, (int(np.max(step)), steps)
        self._mine: dict[Place, RoundScores] = {}
        self._ranks: list[int] = []  # of each batch so far
        self._noted: dict[Place, dict[str, list[_Noted]]] = {
            lane: collections.defaultdict(list) for lane in np.ndindex(self._lanes)
        }
        self.samples = {lane: SampleLog(data) for lane in np.ndindex(self._lanes)}
        self.seconds = 0.0  # that this host's rewards took for the slowest batch

    def begin(self, attempt: int, wanted: np.ndarray, rank: int = 0) -> None:
        """Make room for this host's share of the `wanted` places `[..., P, G]`.

        That is some of a sweep's lanes, or some of a run's groups. Monitors see only a step's first
        round, and not the continuations of responses that they have seen.
        """
        grader, pairs = self._grader, self._setup.needs.pairs
        is_watched = attempt == 0 and not (rank == 1 and 0 in self._ranks)
        count = len(grader.functions if is_watched else grader.rewards)
        self._ranks.append(rank)
        shares: dict[Place, np.ndarray] = {(): hosts.share(wanted)}
        if self._lanes:
            shares = {(int(i),): wanted[i] for i in hosts.share(np.arange(*self._lanes))}
        self._mine = {
            lane: RoundScores(grader, self._data, own, count, pairs, *self._when)
            for lane, own in shares.items()
        }

    def grade_ended(self, rollout: Rollout, ended: np.ndarray) -> None:
        """Begin on a single run's `ended` groups, while the others are still being sampled."""
        self._mine[()].add_ended(*hosts.share((rollout, ended)))

    def grade(
        self, sampled: Sampled, unused: np.ndarray, meanwhile: Callable[[], Any] | None
    ) -> Rollout:
        """The round's rollout with its rewards. `meanwhile` feeds the devices from a thread.

        Nothing is noted for the lanes in which the round is `unused`.
        """
        by_host = self._grader.on_each_host(
            lambda: {lane: self._grade_share(sampled, lane) for lane in self._mine},
            beside(meanwhile) if meanwhile else None,
        )
        graded = []
        for lane in np.ndindex(self._lanes):
            shares = [found[lane] for found in by_host if lane in found]
            arrays = (share._replace(log={}) for share in shares)
            whole: _HostShare = jax.tree.map(lambda *parts: np.concatenate(parts), *arrays)
            if not unused[lane]:
                self._note(lane, [share.log for share in shares], whole.scores)
            graded.append(
                jax.tree.map(itemgetter(lane), sampled.rollout)._replace(
                    rewards=whole.rewards,
                    token_rewards=whole.token_rewards,
                    trace_lengths=whole.trace_lengths,
                )
            )
        rollout: Rollout = stacked(graded, self._lanes)
        return rollout

    def metrics(self) -> dict[str, Any]:
        """What was logged, over all the batches."""
        names = dict.fromkeys(name for own in self._noted.values() for name in own)
        rank = min(*self._ranks, 1)
        totals = [{x: _total(own[x], rank) for x in names} for own in self._noted.values()]
        return dict(stacked(totals, self._lanes))

    def _grade_share(self, sampled: Sampled, lane: Place) -> _HostShare:
        whole, episodes, own = sampled.rollout, sampled.episodes_of(lane), self._mine[lane]
        rollout = jax.tree.map(itemgetter(lane), whole) if lane else hosts.share(whole)
        completions = own.finish(rollout, episodes)
        scores, log, count = own.scores, own.log, len(self._grader.rewards)
        extra = {name: log.pop(name) for name in [*log] if name.startswith("extra/")}
        messages = {place: x.messages for place, x in zip(completions, episodes, strict=False)}
        is_given = self._ranks[-1] == 2
        self.samples[lane].add(GradedBatch(rollout, completions, messages, scores, extra, is_given))
        self.seconds = max(self.seconds, own.seconds)
        rewards = scores[..., :count] if count else np.zeros((*scores.shape[:2], 1), np.float32)
        lists = {place: given for place, given in own.lists.items() if place[1] < count}
        rewards, token_rewards = self._on_tokens(rollout, completions, rewards, lists)
        noted = {name: _Noted(x, len(completions), self._ranks[-1]) for name, x in log.items()}
        return _HostShare(scores, rewards, token_rewards, self._data.trace_lengths(rollout), noted)

    def _on_tokens(
        self,
        rollout: Rollout,
        completions: dict[int, Completion],
        rewards: np.ndarray,
        lists: Lists,
    ) -> tuple[np.ndarray, np.ndarray | None]:
        """Move the rewards that were given by token or by span from their responses to tokens."""
        if not places_rewards(self._setup.needs):
            functions = self._grader.rewards  # a game's turns are paid apart without being asked
            if any(not is_own_reward(functions[k]) for _, k in lists):
                self._progress.once(
                    "Note: this method uses only the sum of a response's token rewards. To use "
                    "their places, take ppo, bpco, reinforce-pp or an advantage that names "
                    "token_rewards."
                )
            return rewards, None
        rewards, earned = rewards.copy(), np.zeros((*rollout.mask.shape, rewards.shape[-1]), "f")
        for (i, k), given in lists.items():
            response = np.unravel_index(i, rollout.finished.shape)
            ids, text = completions[i].ids or [], text_of(completions[i].reply)
            each = by_token.on_tokens(given, ids, text, self._data.tokenizer.decode)
            earned[response][rollout.mask[response], k], rewards[response][k] = each, 0
        return rewards, earned

    def _note(self, lane: Place, logs: list[dict[str, _Noted]], scores: np.ndarray) -> None:
        """Keep the hosts' `logs`, and the mean of each monitor that has seen this batch."""
        noted, method = self._noted[lane], self._setup.method
        for log in logs:
            for name, value in log.items():
                noted[f"rewards/{name}"].append(value)
        group = None if method.collect else method.group  # which leaves out a greedy response
        watched = np.moveaxis(scores[:, :group, len(self._grader.rewards) :], -1, 0)
        for name, own in zip(names_of(self._grader.monitors), watched, strict=False):
            mean, known = float(mean_score(own, (0, 1))), int((~np.isnan(own)).sum())
            noted[f"monitor/{name}"].append(_Noted(mean, known, self._ranks[-1]))


def _total(noted: list[_Noted], rank: int) -> Any:
    """Counts, which are whole numbers, add up. Anything else is a mean over the calls of `rank`."""
    if noted and isinstance(noted[0].value, int):
        return sum(x.value for x in noted)
    known = [x for x in noted if x.rank == rank and not np.isnan(x.value)]
    if not known:
        return float("nan")
    return float(np.average([x.value for x in known], weights=[x.responses for x in known]))
