"""The responses that a run logs at each step: one group, as text and token by token."""

from collections.abc import Mapping
from operator import itemgetter
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxrl_llm import hosts
from jaxrl_llm.report.pieces import pieces
from jaxrl_llm.rewards.calling import names_of
from jaxrl_llm.rewards.grading import Completion, arguments
from jaxrl_llm.rollout import Rollout, lengths_of
from jaxrl_llm.rollouts.source import Logs
from jaxrl_llm.tasks.encoded import Encoded

# A column from `log_extra` with one of these names is saved as `extra/NAME`.
_OWN_COLUMNS = (
    "step",
    "prompt",
    "completion",
    "finished",
    "rewards",
    "monitors",
    "given",
    "inputs",
)
Line = dict[str, Any]


class GradedBatch(NamedTuple):
    """One host's share of some graded responses. A place is an index in the flattened `[P, G]`."""

    rollout: Rollout
    completions: Mapping[int, Completion]  # by place, like the next
    messages: Mapping[int, Any]  # of episodes, as the model read them
    scores: np.ndarray  # [P, G, rewards and monitors]
    extra: Mapping[str, list[Any]]  # the columns that rewards have logged
    is_given: bool


class SampleLog:
    """Remembers what a step has graded, until it is known which group the step trains on first."""

    def __init__(self, data: Encoded) -> None:
        self._data, self._graded = data, list[GradedBatch]()

    def add(self, graded: GradedBatch) -> None:
        self._graded.append(graded)

    def logs(self, rollout: Rollout) -> Logs:
        """The lines for the first group of `rollout`. All hosts must call this together."""
        _, group, places = _first_group(rollout)
        mine = self._lines_for(int(group.prompts.ids[0]))
        keys = [_key(group, 0, place) for place in places]
        found = [mine[key].pop(0) if mine.get(key) else None for key in keys]
        samples = []
        for place, *by_host in zip(places, *hosts.gather(found), strict=True):
            line = next(filter(None, by_host), None) or self._edited(group, place)
            attached = {
                k: x[0, place].item() for k, x in (group.inputs or {}).items() if x.ndim == 2
            }
            samples.append(line | ({"inputs": attached} if attached else {}))
        return {"samples": samples, "tokens": [self._tokens(group, place) for place in places]}

    def _lines_for(self, id: int) -> dict[bytes, list[Line]]:
        """The lines of all the responses that this host graded for a prompt, by their tokens."""
        found: dict[bytes, list[Line]] = {}
        for graded in self._graded:
            size = graded.scores.shape[1]
            for place in graded.completions:
                if graded.rollout.prompts.ids[place // size] == id:
                    key = _key(graded.rollout, *divmod(place, size))
                    found.setdefault(key, []).append(self._line(graded, place))
        return found

    def _line(self, graded: GradedBatch, place: int) -> Line:
        task, completion = self._data.task, graded.completions[place]
        scores = graded.scores[divmod(place, graded.scores.shape[1])].tolist()
        line = {
            "prompt": completion.prompt,
            "completion": graded.messages.get(place) or arguments([completion])["completions"][0],
            "finished": completion.finished,
            "rewards": dict(zip(task.reward_names, scores[: len(task.rewards)], strict=False)),
        }
        if watched := scores[len(task.rewards) :]:
            line["monitors"] = dict(zip(names_of(task.monitors), watched, strict=True))
        if graded.is_given:
            line["given"] = True
        for name, values in graded.extra.items():
            column = name.removeprefix("extra/")
            if place < len(values):
                line[name if column in _OWN_COLUMNS else column] = values[place]
        return line

    def _edited(self, group: Rollout, place: int) -> Line:
        """The line of a response that `collect` changed after it was graded."""
        whole = group._replace(
            mask=np.arange(group.mask.shape[-1]) < lengths_of(group.mask)[..., None]
        )
        completion = self._data.completions(whole)[place]
        return self._line(
            GradedBatch(group, {place: completion}, {}, group.rewards, {}, False), place
        )

    def _tokens(self, group: Rollout, place: int) -> Line:
        length = lengths_of(group.mask[0, place])
        ids, trained = group.tokens[0, place, :length], group.mask[0, place, :length]

        def known(x: Any) -> np.ndarray:
            values = np.nan if x is None else x[0, place, :length]
            return np.where(trained, values, np.nan).astype(np.float32)

        return {
            "ids": np.int32(ids),
            "trained": trained,
            "logp": known(group.logp),
            "entropy": known(group.entropy),
            "pieces": pieces(self._data.tokenizer.decode_all, ids.tolist()),
        }


def advantage_lines(rollout: Rollout, advantages: Any, of_step: int) -> list[Line]:
    """The advantages `[P, G, T]` of the first group, which was logged at step `of_step`."""
    number, group, places = _first_group(rollout)
    values, lengths = np.asarray(advantages)[number], lengths_of(group.mask[0])
    values = np.where(group.mask[0, :, : values.shape[-1]], values, np.float32(np.nan))
    return [{"of_step": of_step, "advantage": values[i, : lengths[i]]} for i in places]


def _first_group(rollout: Rollout) -> tuple[int, Rollout, list[int]]:
    """The first group that has tokens: its number, itself as `[1, G]`, and its used places."""
    present = np.any(rollout.mask, -1)
    first = int(present.any(-1).argmax())
    group = jax.tree.map(itemgetter(slice(first, first + 1)), rollout)
    return first, group, np.flatnonzero(present[first]).tolist()


def _key(rollout: Rollout, group: int, place: int) -> bytes:
    tokens = np.asarray(rollout.tokens[group, place], np.int32)
    return tokens[: lengths_of(rollout.mask[group, place])].tobytes()
