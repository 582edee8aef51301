"""The exact mean, bias and variance of a method's gradient, by listing every possible rollout."""

import dataclasses
import itertools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.flatten_util import ravel_pytree
from scipy import special, stats

from jaxrl_llm import advantages
from jaxrl_llm.errors import require
from jaxrl_llm.method import Method
from jaxrl_llm.models import frozen
from jaxrl_llm.policies import Policy, filters
from jaxrl_llm.recipes import Recipe, configure
from jaxrl_llm.rollout import Prompts, Rollout, until_first
from jaxrl_llm.run.checks import check_method, try_group
from jaxrl_llm.run.dry_run import OwnInputs
from jaxrl_llm.sampling.softmax import NEVER, categorical_scores
from jaxrl_llm.step import learner, responding, update
from jaxrl_llm.step.experience import select
from jaxrl_llm.step.setup import Setup
from jaxrl_llm.step.sizes import Sizes
from jaxrl_llm.step.state import initial
from jaxrl_llm.sweeps.grid import Grid
from jaxrl_llm.tasks import DeviceTask, columns

MAX_RESPONSES, MAX_ROLLOUTS = 4096, 2_000_000
_AT_ONCE = 2**22  # numbers of gradient in memory, over all of a chunk's rollouts and lanes


@dataclasses.dataclass(frozen=True)
class ExactGradient:
    """The result of `exact_gradient`: the mean and variance of a method's gradient estimate.

    Gradients point in the direction of ascent, which is minus the gradient of the loss. Each is
    flattened into one vector over all `N` parameters of the policy. If `exact_gradient` was given a
    `grid`, every attribute and property except `true` has one more leading axis for each of the
    grid's keys.

    Attributes:
        mean: The expected value of the method's estimate, as an array `[N]`.
        variance: The variance of the estimate, summed over the parameters.
        true: The true gradient of the policy's expected total reward, as an array `[N]`. If the
            policy has `top_k` or `top_p`, that is the reward under those.
    """

    mean: np.ndarray
    variance: np.ndarray  # summed over the parameters
    true: np.ndarray  # the gradient of the expected total reward

    @property
    def bias(self) -> np.ndarray:
        """The bias `mean - true`, as an array `[N]`.

        An estimate that points the right way but has another length counts as biased here. Use
        `cosine` to compare the directions alone.
        """
        return np.asarray(self.mean - self.true)

    @property
    def cosine(self) -> np.ndarray:
        """The cosine of the angle between `mean` and `true`. It is 1 if they point the same way."""
        lengths = np.linalg.norm(self.mean, axis=-1) * np.linalg.norm(self.true)
        return np.asarray(self.mean @ self.true / lengths)

    @property
    def relative_variance(self) -> np.ndarray:
        """The variance relative to the signal, `variance / |mean|^2`.

        Scaling the gradient does not change it, so it compares methods whatever their learning
        rates.
        """
        return np.asarray(self.variance / (self.mean**2).sum(-1))


def _graded(task: DeviceTask, rollout: Rollout) -> Rollout:
    first, second = (jnp.atleast_3d(task.rewards(rollout, jax.random.key(i))) for i in (0, 1))
    require(jnp.array_equal(first, second), "An exact gradient needs rewards without noise.")
    require(
        task.token_rewards(rollout, jax.random.key(0)) is None,
        "An exact gradient takes rewards for whole responses, and not for tokens.",
    )
    return rollout._replace(rewards=first.astype(float))


def every_response(
    policy: Policy, task: DeviceTask, prompts: Prompts
) -> tuple[Rollout, np.ndarray]:
    """List and grade every token sequence for every prompt.

    Sequences that differ only after their end are the same response. The second result is a mask
    `[prompts, sequences]` that keeps one of each.
    """
    length = policy.max_new_tokens
    require(
        policy.vocabulary**length <= MAX_RESPONSES,
        f"{policy.vocabulary} tokens at each of {length} positions make more than the limit of "
        f"{MAX_RESPONSES:,} responses. Use a smaller policy.",
    )
    sequences = jnp.array(list(itertools.product(range(policy.vocabulary), repeat=length)))
    tokens = jnp.broadcast_to(sequences, (len(prompts.ids), *sequences.shape))
    ends = policy.ends(prompts, tokens)
    mask = until_first(ends)
    rollout = Rollout(prompts, tokens, mask, jnp.zeros(mask.shape), ends.any(-1))
    rollout = rollout._replace(logp=jax.jit(type(policy).score)(policy, rollout).logp * mask)
    return _graded(task, rollout), np.asarray((mask | (tokens == 0)).all(-1))


def _drawn_logp(policy: Policy, responses: Rollout) -> Array:
    """Each response's log-prob `[prompts, sequences]` after the policy's top-k and top-p."""
    if filters.has_filter(policy):
        logits = filters.filtered(policy, policy.token_logits(responses))
        logp = categorical_scores(logits, responses.tokens).logp
    else:
        logp = policy.score(responses).logp
    return jnp.where(responses.mask, logp, 0).sum(-1)


def _with_top(setup: Setup, sampler: Policy, rollout: Rollout) -> Rollout:
    """Add what the method reads of the sampler's likeliest tokens."""
    rollout = jax.jit(responding.with_top, static_argnums=2)(sampler, rollout, setup.top_kept)
    if "sampling_mask" not in setup.needs.inputs:
        return rollout
    left = filters.sampling_mask(sampler, rollout.inputs["top_logp"])
    return rollout._replace(inputs=rollout.inputs | {"sampling_mask": left})


def _draws(chances: np.ndarray, count: int, ordered: bool = False) -> tuple[np.ndarray, np.ndarray]:
    """Every outcome of `count` independent draws, with its probability."""
    options = len(chances)
    outcomes = options**count if ordered else math.comb(options + count - 1, count)
    require(
        outcomes <= MAX_ROLLOUTS,
        f"There are more than the limit of {MAX_ROLLOUTS:,} rollouts to list. "
        "Use fewer prompts, a smaller group or a smaller task.",
    )
    if ordered:
        picks = np.array(list(itertools.product(range(options), repeat=count)))
        return picks, chances[picks].prod(-1)
    picks = np.array(list(itertools.combinations_with_replacement(range(options), count)))
    repeats = sum(np.log((picks[:, : i + 1] == picks[:, i, None]).sum(-1)) for i in range(count))
    return picks, chances[picks].prod(-1) * np.exp(special.gammaln(count + 1) - repeats)


def _every_rollout(
    method: Method, sampler: Policy, responses: Rollout, distinct: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Prompts `[outcomes, P]`, responses `[outcomes, P, G]` and each outcome's probability."""
    groups = []
    for prompt, logp in enumerate(np.asarray(jax.jit(_drawn_logp)(sampler, responses), np.float64)):
        options = np.flatnonzero(distinct[prompt] & (logp > NEVER / 2))
        picks, chances = _draws(special.softmax(logp[options]), method.group)
        groups.append((np.full(len(picks), prompt), options[picks], chances / len(distinct)))
    ids, members, chances = map(np.concatenate, zip(*groups, strict=True))
    remembers = isinstance(method.advantage, advantages.Stateful)
    picks, weights = _draws(chances, method.prompts, ordered=remembers)
    if method.sampling_rounds > 1:
        # Dynamic sampling changes only how likely each number of untied groups is.
        untied = np.asarray(advantages.untied(responses.rewards[ids[:, None], members, 0]))
        full, rate = method.prompts, min(chances[untied].sum(), 1)
        found, over_rounds = untied[picks].sum(-1), stats.binom(full * method.sampling_rounds, rate)
        wanted = np.where(found == full, over_rounds.sf(full - 1), over_rounds.pmf(found))
        weights *= wanted / np.maximum(stats.binom.pmf(found, full, rate), 1e-300)
    return ids[picks], members[picks], weights


def exact_gradient(
    method: Recipe,
    policy: Policy,
    task: DeviceTask,
    *,
    prompts: int = 1,
    group: int = 4,
    grid: dict[str, Any] | None = None,
    state: Any = None,
    sampler: Policy | None = None,
    teacher: Policy | None = None,
    **settings: Any,
) -> ExactGradient:
    """Compute the exact mean, bias and variance of a method's gradient estimate on a tiny task.

    ```python
    from jaxrl_llm import exact_gradient, methods, tasks

    task = tasks.questions(4)
    result = exact_gradient(methods.grpo, task.policy(), task, group=4)
    print(result.cosine, result.relative_variance)
    ```

    Every rollout that could be sampled is listed and weighted by its probability, so there is no
    sampling error. The estimate is the gradient that training would take from one whole rollout,
    with the policy as its own reference. There may be at most 4,096 possible responses to a prompt,
    and at most 2,000,000 possible rollouts.

    Args:
        method: A function that builds a method, such as `methods.grpo`, or a `Method`. It may not
            use a critic, preference pairs, a curriculum, `collect` or a random key.
        policy: The policy at which the gradient is taken. It must define `vocabulary`, and
            `token_logits` if it has `top_k` or `top_p` or the method reads whole distributions.
        task: A device task whose rewards have no noise and are given to whole responses.
        prompts: The number of prompts in a rollout, which are drawn independently and uniformly.
        group: The number of responses to each prompt.
        grid: Lists of values for numeric hyperparameters of the method, by name. Every combination
            is computed in one pass. Counts, such as `group`, cannot be varied in this way. None
            computes one result.
        state: The state of a stateful advantage, such as `Run.state`. None means its state before
            any training.
        sampler: The policy that draws the responses, such as one with stale weights, or
            `policy.replace(top_k=2)`. None means `policy` itself.
        teacher: The teacher, for a method that reads its log-probs or logits.
        **settings: Values for any of the method's other hyperparameters.

    Returns:
        An `ExactGradient` with the estimate's mean and variance, and the true gradient.

    Raises:
        InputError: If the method or the task is not of this kind, or there are too many rollouts to
            list.
    """
    require(isinstance(task, DeviceTask), "An exact gradient needs a device task.")
    axes = grid or {"lr": [settings.pop("lr", 0.0)]}
    sizes = {name: x for name, x in (("prompts", prompts), ("group", group)) if name not in axes}
    layout = Grid.checked(method, axes, 1, sizes | settings)
    program, *others = layout.programs()
    require(
        not others and {*axes} == {*program.lanes[0].numbers},
        "The grid of an exact gradient takes only numbers of the method that can be traced.",
    )
    numbers = {name: jnp.float32([lane.numbers[name] for lane in program.lanes]) for name in axes}
    example = program.general
    require(
        not example.collect,
        "An exact gradient lists the plain groups that could be sampled, so it takes no collect.",
    )
    check_method(example, task, has_teacher=teacher is not None)
    named = columns.of_task(task, example).numbers
    try_group(program, len(task.reward_names), task.size, OwnInputs.of(named))
    policy = policy.replace(params=frozen.thawed(policy.params))
    sampler = policy if sampler is None else sampler
    require(
        isinstance(sampler, Policy)
        and (sampler.vocabulary, sampler.max_new_tokens)
        == (policy.vocabulary, policy.max_new_tokens),
        "sampler must be a Policy with the same vocabulary and max_new_tokens as the policy.",
    )
    setup = Setup.of(
        example,
        policy,
        teacher=teacher,
        columns=named,
        sizes=Sizes(prompts * group),
        num_prompts=task.size,
    )
    require(
        not (example.critic or setup.needs.pairs),
        "An exact gradient takes no critic and no pairs. For pairs, see exact_mixing.",
    )
    require(
        not (example.curriculum or "key" in setup.needs.inputs),
        "An exact gradient takes no curriculum and no random key.",
    )
    if "sampling_mask" in setup.needs.inputs:
        filters.check_kept(sampler, setup.top_kept)
    responses, distinct = every_response(sampler, task, task.prompts(jnp.arange(task.size)))
    ids, members, weights = _every_rollout(example, sampler, responses, distinct)
    responses, greedy = _with_top(setup, sampler, responses), None
    if "greedy_rewards" in setup.needs.inputs:
        greedy = sampler.sample(responses.prompts, jax.random.key(0), 1, greedy=True)
        greedy = _with_top(setup, sampler, _graded(task, greedy)._replace(entropy=None))
    blank = initial(setup, jnp.uint32(0))
    if state is not None:
        blank = blank._replace(memory=state)

    def ascent(values: dict[str, Array], ids: Array, members: Array) -> Array:
        lane = setup.replace(method=configure(program.recipe, **program.fixed, **values))

        drawn = jax.tree.map(lambda x: x[ids[:, None], members], responses[1:])
        if greedy is not None:
            drawn = jax.tree.map(lambda x, y: jnp.concatenate([x, y[ids]], 1), drawn, greedy[1:])
        asked = jax.tree.map(lambda x: x[ids], responses.prompts)
        experience = select(lane, Rollout(asked, *drawn))
        if example.teacher_sees:
            experience = experience._replace(teacher_prompts=task.privileged_prompts(ids))
        now, experience, _ = learner.learn(lane, blank, experience, update=False)
        _, batch = update.prepare(lane, now, experience)
        goal = update.objective(lane, now)
        return -ravel_pytree(goal.gradient(policy.params, batch)[0])[0]

    def expected_reward(params: Any) -> Array:
        logp = _drawn_logp(policy.replace(params=params), responses)
        return (distinct * jnp.exp(logp) * advantages.reinforce(responses.rewards)).sum(1).mean()

    true = np.asarray(
        ravel_pytree(jax.jit(jax.grad(expected_reward))(policy.params))[0], np.float64
    )
    every = jax.jit(jax.vmap(jax.vmap(ascent, (None, 0, 0)), (0, None, None)))
    size = min(len(weights), max(1, _AT_ONCE // (len(program.lanes) * max(len(true), 256))))
    mean, square = np.zeros((len(program.lanes), len(true))), np.zeros(len(program.lanes))
    for start in range(0, len(weights), size):
        part = np.arange(start, start + size)
        chunk = np.minimum(part, len(weights) - 1)
        grads = np.asarray(every(numbers, ids[chunk], members[chunk]), np.float64)
        share = weights[chunk] * (part == chunk)
        mean, square = mean + share @ grads, square + (grads**2).sum(-1) @ share
    shape = [len(layout.axes[name]) for name in axes] if grid else ()
    variance = np.maximum(square - (mean**2).sum(-1), 0)
    return ExactGradient(mean.reshape(*shape, -1), variance.reshape(shape), true)
