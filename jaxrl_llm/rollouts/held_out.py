"""Score a policy's responses to prompts that it is never trained on."""

import math
from collections.abc import Mapping
from functools import partial
from typing import Any

import jax
import numpy as np
from jax import Array

from jaxrl_llm._stats import response_means
from jaxrl_llm.evaluation import answering, responses, scores
from jaxrl_llm.evaluation.answering import Answering, Rows
from jaxrl_llm.losses import k3
from jaxrl_llm.policies import Policy, generation, running
from jaxrl_llm.policies.generation import Keyed, Request
from jaxrl_llm.policies.prompts import bucket
from jaxrl_llm.rewards.calling import names_of
from jaxrl_llm.rewards.grading import Grader
from jaxrl_llm.rollout import Rollout
from jaxrl_llm.rollouts import padding
from jaxrl_llm.rollouts.collect import Collector
from jaxrl_llm.sampling.engine import Engine
from jaxrl_llm.step.inputs import logp_of, teacher_of
from jaxrl_llm.step.setup import Setup
from jaxrl_llm.step.state import State, Use
from jaxrl_llm.tasks import TextTask
from jaxrl_llm.tasks.encoded import Encoded
from jaxrl_llm.tasks.privileged import Privileged

_NAME = "the held-out sampler"
_KL_KEYS = 2**30  # where the numbers of its keys start, apart from those of the responses
_FEW = 32  # prompts that any device can answer at once
# Training's sampler gives a whole group where one greedy response is wanted. Up to so many decoding
# steps, and so many products with a weight, that takes a small part of the time of compiling.
_FEW_STEPS, _LITTLE_WORK = 512, 2e9


def _policy_and_key(setup: Setup, params: Any, seed: Array) -> tuple[Policy, Array]:
    """The key comes from the seed alone, so a change in score is a change in the policy."""
    key = jax.random.fold_in(jax.random.key(seed), Use.HELD_OUT)
    return setup.policy.replace(params=params), key


def _teacher_kl(setup: Setup, state: State, rollout: Rollout) -> Array:
    """`[P]`: the mean k3 from the policy to the teacher, over a sampled response's tokens."""
    teacher_logp = logp_of(teacher_of(setup, state), rollout, setup.sizes)
    return response_means(k3(rollout.logp, teacher_logp), rollout.mask)[:, 0]


def _with_sources(result: dict[str, Any], of_sources: Mapping[str, scores.Score]) -> dict[str, Any]:
    """`result` with each source's scores, their intervals, and its number of problems."""
    intervals = {name: x.interval and [*x.interval] for name, x in of_sources.items()}
    result = result | {"intervals": result.get("intervals", {}) | intervals}
    for name, x in of_sources.items():
        result[name] = x.mean
        if name.endswith("/reward"):
            result[name.removesuffix("reward") + "problems"] = len(x.by_problem)
    return result


def fit_by_source(data: Encoded, fits: np.ndarray) -> dict[str, Any]:
    """For offline data, each source's `reward`, from the fit to each row."""
    ids = [*map(str, range(data.size))]
    if not (sources := scores.sources_of(data.rows, ids)):
        return {}
    whole = {"reward": scores.score(dict(zip(ids, fits.tolist(), strict=True)), share=True)}
    return _with_sources({}, scores.by_source(whole, sources, share=True))


def _result(
    answers: Rows, kl: Rows, task: TextTask, grader: Grader, batch: int, sources: Mapping[str, str]
) -> dict[str, Any]:
    """One lane's scores, from its responses and from each prompt's KL to any teacher."""
    rows = responses.gradable(responses.graded(answers, grader, batch), task.rewards)
    greedy, names = [row for row in rows if row["greedy"]], task.reward_names
    of_reward = scores.summarise(rows)
    found = of_reward | scores.parts(greedy, names, names_of(task.monitors))
    main = found.get("greedy", scores.Score(np.nan, None, {}))
    if kl:
        found["kl_teacher"] = scores.score(scores.means(kl, "kl"), share=False)
    if not task.rewards:  # as in training, `reward` is then minus the KL
        main = scores.score({id: -x for id, x in found["kl_teacher"].by_problem.items()}, False)
    result: dict[str, Any] = {"reward": main.mean}
    of_reward = {"reward": main} | {name: x for name, x in of_reward.items() if name != "greedy"}
    of_sources = scores.by_source(of_reward, sources, scores.is_binary(rows))
    if kl:
        of_sources |= scores.by_source({"kl_teacher": found["kl_teacher"]}, sources, share=False)
    if scores.is_binary(rows):
        result["accuracy"] = main.mean
    shown = [
        {name: row[name] for name in ("prompt", "completion", "finished")}
        | ({"completion": row["messages"]} if task.has_episodes else {})
        | {"rewards": {name: row["rewards"].get(name, np.nan) for name in names}}
        for row in greedy[:3]
    ]
    if task.rewards and (ungraded := sum(row["reward"] is None for row in greedy)):
        result["ungraded"] = ungraded
    result |= {
        "interval": main.interval and [*main.interval],
        "problems": len(main.by_problem),
        **{name: x.mean for name, x in found.items() if name != "greedy"},
        "intervals": {name: x.interval and [*x.interval] for name, x in found.items()},
        "by_problem": {name: x.by_problem for name, x in (found | of_sources).items()},
        "examples": shown,
    }
    return _with_sources(result, of_sources)


def _greedy_batches(data: Encoded, prompts: int, group: int) -> int:
    """How many batches of prompts to answer at once, in about the memory of training's sampler.

    Each greedy response needs a whole prompt's cache, where a group shares one.
    """
    new = data.policy.max_new_tokens
    affordable = max((data.longest + group * new) // (data.longest + new), _FEW // prompts, 1)
    return min(affordable, group, -(-data.size // prompts))


def _suits(collector: Collector, data: Encoded, lanes: int) -> bool:
    """Whether training's sampler can answer the prompts of `data`, with little waste."""
    setup, trained = collector.compiler.setup, collector.data
    method, (prompts, group) = setup.method, setup.needs.shape
    has_other_program = method.collect or method.carry or method.offline or collector.is_apart
    if has_other_program or data.task.has_episodes or not padding.is_free(data):
        return False
    steps = math.ceil(data.size / prompts) * data.policy.max_new_tokens
    work = lanes * steps * prompts * group * data.policy.config.active_weights
    room = min(bucket(trained.longest, trained.limit), answering.LONG_PROMPT)
    return data.longest <= room and steps <= _FEW_STEPS and work <= _LITTLE_WORK


def _in_rounds(size: int, prompts: int) -> list[Request]:
    """Greedy requests that each have as many prompts as a round of training."""
    return [
        Request(np.arange(i, i + prompts) % size, 1, True, prompts, min(prompts, size - i), 1)
        for i in range(0, size, prompts)
    ]


def evaluate(
    engine: Engine,
    state: State,
    data: Encoded,
    samples: int = 0,
    informed: Privileged | None = None,
    collector: Collector | None = None,
    is_start: bool = False,
) -> list[dict[str, Any]]:
    """Each lane's greedy mean `reward`, also called `accuracy` if it is 0 or 1, and its `interval`.

    `samples` adds scores such as `avg@8`. `intervals` and `by_problem` hold those of every score.
    Several sources each have theirs, as in `source/NAME/reward`. `informed` has the prompts of a
    privileged teacher. The sampler of training's `collector` is used if that is quicker than
    compiling another. With `is_start`, all the lanes have the same weights.
    """
    setup, task, lanes = engine.compiler.setup, data.task, state.step.shape
    prompts = setup.sizes.sample_batch or setup.method.prompts
    size = prompts * _greedy_batches(data, prompts, setup.method.group)
    requests = partial(generation.requests, data.policy, data.size, shards=engine.shards)
    # Prompts are padded to one length, so that the sampler is compiled once.
    usual = max((len(x) for x in data.tokens if len(x) <= answering.LONG_PROMPT), default=1)
    grader = Grader(task.rewards, task.monitors, engine.interruptible)
    keyed = Keyed(_policy_and_key, (state.params, state.seed))
    answers = Answering(engine, grader, data, keyed, setup.needs.pairs, usual, lanes)
    sources = scores.sources_of(data.rows, answers.problem_ids)
    has_teacher = setup.teacher is not None or informed is not None

    plan, count = requests(None, size), math.prod(lanes)
    # Sampled responses depend on a lane's seed, as those of a policy's own `sample` may.
    only_greedy = not (samples or has_teacher) and running.has_slots(data.policy)
    if collector and not has_teacher and _suits(collector, data, count):
        plan = _in_rounds(data.size, setup.needs.prompts)
        answers.greedy, answers.width = partial(collector.greedy, state), collector.data.longest
    elif is_start and count > 1 and only_greedy and data.longest == usual and grader.functions:
        share = math.ceil(data.size / count)
        plan = generation.requests(data.policy, share, None, size, engine.shards)
        once = answers.shared_out(_NAME, plan, share)
        return [_result(once, [], task, grader, size, sources)] * count
    if samples:
        plan += requests(samples, prompts * setup.method.group)
    rows: list[Rows] = [[] for _ in np.ndindex(lanes)]
    for number, request in enumerate(plan if grader.functions else []):
        groups = "" if request.greedy else f" for groups of {request.group}"
        found = answers.answer(_NAME + groups, plan, number)
        rows = [earlier + new for earlier, new in zip(rows, found, strict=True)]
    kl: list[Rows] = [[] for _ in rows]
    for call, request in enumerate(requests(1, size) if has_teacher else [], _KL_KEYS):
        rollout = answers.sample(_NAME, request, call).rollout
        if informed and task.environment:  # which has written part of each prompt
            rollout = rollout._replace(prompts=informed.before(rollout.prompts))
        elif informed:
            widest = informed.prompts(np.asarray(rollout.prompts.ids), widest=True)
            rollout = rollout._replace(prompts=widest)
        values = engine.compiler("the held-out KL to the teacher", _teacher_kl, state, rollout)
        ids = [answers.problem_ids[i] for i in request.ids[: request.real_prompts]]
        for own, lane in zip(kl, np.asarray(values).reshape(len(kl), -1).tolist(), strict=True):
            own += [{"problem_id": id, "kl": x} for id, x in zip(ids, lane, strict=False)]
    return [_result(own, kl[i], task, grader, size, sources) for i, own in enumerate(rows)]
