"""Score one lane's round of responses, a few groups at a time if the rewards allow it."""

import time
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from jaxrl_llm import hosts
from jaxrl_llm.episodes import player
from jaxrl_llm.episodes.episode import Episode
from jaxrl_llm.rewards.calling import are_collective, grades_by_group
from jaxrl_llm.rewards.grading import Completion, Grader, Lists
from jaxrl_llm.rollout import Rollout
from jaxrl_llm.tasks.encoded import Encoded


class RoundScores:
    """The scores `[P, G, functions]` of the grader's first functions, as they come in.

    `log` and `lists` are as the grader would give them for the whole round at once. Only the places
    that are `wanted` `[P, G]` are graded, and a place is an index in the flattened `[P, G]`.
    """

    def __init__(
        self,
        grader: Grader,
        data: Encoded,
        wanted: np.ndarray,
        functions: int,
        answers_only: bool,
        step: int,
        steps: int,
    ) -> None:
        self._grader, self._data, self._answers_only = grader, data, answers_only
        self.wanted, shape = wanted, (*wanted.shape, functions)
        self._when, self._graded = (step, steps), np.zeros(shape[0], bool)
        self._early = [k for k in range(shape[2]) if grades_by_group(grader.functions[k])]
        self._logged: list[tuple[np.ndarray, dict[str, Any]]] = []
        self.scores = np.full(shape, np.nan, np.float32)
        self.lists: Lists = {}
        self.seconds = 0.0

    def add_ended(self, rollout: Rollout, ended: np.ndarray) -> None:
        """Call the functions that allow it on those of the `ended` groups that are new."""
        groups = np.flatnonzero(ended & ~self._graded)
        if len(groups):
            part = jax.tree.map(lambda x: x[groups], rollout)
            self._graded[groups] = True
            seen = player.completions(self._data, part, [], self._answers_only, self.wanted[groups])
            self._call(self._early, groups, seen)

    def finish(self, rollout: Rollout, episodes: Sequence[Episode]) -> dict[int, Completion]:
        """Grade what is left. Returns each place's response as the rewards saw it."""
        left = list(range(self.scores.shape[2]))
        if self._graded.any():
            self.add_ended(rollout, np.ones_like(self._graded))
            left = [k for k in left if k not in self._early]
        seen = player.completions(self._data, rollout, episodes, self._answers_only, self.wanted)
        self._call(left, np.arange(len(self._graded)), seen)
        return dict(zip(np.flatnonzero(self.wanted).tolist(), seen, strict=True))

    @property
    def log(self) -> dict[str, Any]:
        """Counts add up, means are weighted by responses, and columns are put in order."""
        merged: dict[str, Any] = {}
        for name in dict.fromkeys(name for _, log in self._logged for name in log):
            places, values = zip(
                *((x, log[name]) for x, log in self._logged if name in log), strict=True
            )
            if len(values) == 1 and len(places[0]) == self.scores[..., 0].size:
                merged[name] = values[0]
            elif name.startswith("extra/"):
                pairs = (zip(*pair, strict=False) for pair in zip(places, values, strict=True))
                known = {place: value for pair in pairs for place, value in pair}
                merged[name] = [known.get(i) for i in range(self.scores[..., 0].size)]
            elif isinstance(values[0], int):
                merged[name] = sum(values)
            else:
                merged[name] = float(np.average(values, weights=[len(x) for x in places]))
        return merged

    def _call(self, numbers: list[int], groups: np.ndarray, completions: list[Completion]) -> None:
        size, more = self.scores.shape[1], bool(self._graded.any() and not self._graded.all())
        if not completions:
            return self._serve_other_hosts(numbers)
        start = time.perf_counter()
        scores, lists, log = self._grader.grade(completions, numbers, *self._when, more)
        self.seconds += time.perf_counter() - start
        places = (groups[:, None] * size + np.arange(size))[self.wanted[groups]]
        self.scores[*np.divmod(places[:, None], size), np.array(numbers, int)] = scores
        self.lists |= {(int(places[i]), numbers[k]): given for (i, k), given in lists.items()}
        self._logged.append((places, log))

    def _serve_other_hosts(self, numbers: list[int]) -> None:
        """With nothing of its own to grade, a host takes part in any reward that all compute."""
        shared = [k for k in numbers if are_collective([self._grader.functions[k]])]
        if shared and hosts.count() > 1:
            self._grader.grade(
                [Completion({}, self._data.rows[0]["prompt"], ".", [], True)], shared
            )
