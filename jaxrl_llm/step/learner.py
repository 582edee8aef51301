"""The step from start to finish: choose prompts, sample, grade, and run the stages.

Start with `step`, which calls `collect` for graded responses and `learn` to train on them. A text
task is graded in Python, so `rollouts/collect.py` calls the same pieces one by one.

Shapes: P prompts, G responses to each, T tokens in a response, K rewards.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxrl_llm.models import layout
from jaxrl_llm.policies import Policy, running
from jaxrl_llm.rollout import Prompts, Rollout
from jaxrl_llm.sampling.generate import Sampler, usage
from jaxrl_llm.step import critic, inputs, lag, order
from jaxrl_llm.step.experience import Experience, select
from jaxrl_llm.step.metrics import Metrics, monitors, of_sampling
from jaxrl_llm.step.setup import Setup
from jaxrl_llm.step.state import State, Use, initial
from jaxrl_llm.step.update import train_policy
from jaxrl_llm.tasks.device import graded


class Stage(NamedTuple):
    """One piece of the work that follows grading. A text run compiles each as its own program.

    Attributes:
        name: What progress lines and `plan` call it.
        needed: Says whether this method needs the stage. It is called before anything is computed,
            so it may look at settings and shapes but not at the values of arrays.
        run: Does the work. It returns the state, the experience with any new inputs, and metrics.
        model: Gives the model that it runs, from which `plan` works out its time and memory.
    """

    name: str
    needed: Callable[[Setup, Experience], bool]
    run: Callable[[Setup, State, Experience], tuple[State, Experience, Metrics]]
    model: Callable[[Setup, State], Any]


STAGES = (
    Stage("rescoring", inputs.needs_rescoring, inputs.rescore, inputs.current),
    Stage("reference", inputs.reads("ref_logp"), inputs.add_reference, inputs.reference_of),
    Stage("teacher", inputs.has_teacher, inputs.add_teacher, inputs.teacher_of),
    Stage("critic", critic.has_critic, critic.train_critic, critic.body_of),
    Stage("update", lambda setup, _: True, train_policy, inputs.current),
)
"""What follows grading, in order. Each stage adds inputs that the later ones may read."""


def stages(setup: Setup, experience: Experience) -> list[Stage]:
    """The stages that this method needs. The policy's update is always the last."""
    return [stage for stage in STAGES if stage.needed(setup, experience)]


def start(setup: Setup, seed: Array) -> State:
    """The state before any step. With a lag, it already holds a device task's first batches."""
    state = initial(setup, seed)
    if not (setup.method.lag and setup.task):
        return state
    state = lag.with_room(setup, state, jax.eval_shape(collect, setup, state))

    def add_batch(_: Array, state: State) -> State:
        return lag.pushed(state, collect(setup, lag.ahead(setup, state)))

    filled: State = jax.lax.fori_loop(0, setup.method.lag, add_batch, state)
    return filled


def step(setup: Setup, state: State) -> tuple[State, Experience, Metrics]:
    """Take one whole step on a device task: choose prompts, sample, grade and update.

    Returns the new state, the experience that was trained on, and the metrics. With a lag, the step
    samples one batch and trains on an older one. Metrics of sampling, such as `reward`, then
    describe the batch that was just sampled.
    """
    experience = collect(setup, lag.ahead(setup, state) if setup.method.lag else state)
    watched = monitors(setup, state, experience.rollout)
    if setup.method.lag:
        watched |= of_sampling(setup, experience)
        state, experience = lag.pushed(state, experience), lag.oldest(state)
    state, experience, metrics = learn(setup, state, experience)
    return state, experience, metrics | watched


def collect(setup: Setup, state: State) -> Experience:
    """Sample and grade a step's groups on a device task.

    With dynamic sampling, further rounds of new prompts replace the groups whose rewards are tied.
    """
    method, task = setup.method, setup.task
    assert task is not None

    def add_round(earlier: Experience | None) -> Experience:
        attempt = jnp.int32(0) if earlier is None else earlier.rounds
        prompts = task_prompts(setup, order.next_on_device(setup, state, attempt))
        rollout, used = sample(setup, state, prompts, attempt)
        key = state.key(Use.REWARD, order.position(setup, state, attempt))
        return select(setup, graded(task, rollout, key), earlier, used)

    def has_ties(experience: Experience) -> Array:
        return ~experience.kept.all() & (experience.rounds < method.sampling_rounds)

    experience = add_round(None)
    if method.sampling_rounds > 1:
        experience = jax.lax.while_loop(has_ties, add_round, experience)
    if method.critic and method.critic.privileged:
        informed = task.privileged_prompts(experience.rollout.prompts.ids)
        experience = experience._replace(critic_prompts=informed)
    if method.teacher_sees:
        informed = task.privileged_prompts(experience.rollout.prompts.ids)
        experience = experience._replace(teacher_prompts=informed)
    return experience


def task_prompts(setup: Setup, ids: Array) -> Prompts:
    """A device task's prompts with these `ids`.

    If the method reads `thinking`, they are followed by the same prompts with an empty trace.
    """
    assert setup.task is not None
    prompts = setup.task.prompts(ids)
    if "thinking" not in setup.needs.inputs:
        return prompts
    empty = setup.task.empty_trace_prompts(ids)
    room = ((0, 0), (empty.tokens.shape[1] - prompts.tokens.shape[1], 0))
    widened = Prompts(ids, jnp.pad(prompts.tokens, room), jnp.pad(prompts.mask, room))
    return Prompts(*map(jnp.concatenate, zip(widened, empty, strict=True)))


def sample(setup: Setup, state: State, prompts: Prompts, attempt: Array) -> tuple[Rollout, Metrics]:
    """Sample a group for each prompt, and one more greedy response if the method asks for it.

    `attempt` numbers the rounds of sampling within this step, so that each round draws different
    random numbers. Returns the rollout, without rewards, and metrics of how well a language model's
    sampler used the device. Other policies have no such metrics.
    """
    if running.has_slots(setup.policy):
        slots = sampler(setup, state, prompts, attempt)
        done = slots.run()
        return slots.rollout(done), usage(done)

    policy, key, responses, greedy = _what_to_draw(setup, state, attempt)

    def draw(part: tuple[Prompts, Array]) -> Rollout:
        rollout: Rollout = policy.sample(layout.by_prompt(part[0]), part[1], responses, greedy)
        return with_top(policy, rollout, setup.top_kept)

    calls = setup.sizes.sampler_calls(len(prompts.ids))
    if calls == 1:
        return draw((prompts, key)), {}
    parts = jax.tree.map(lambda x: x.reshape(calls, -1, *x.shape[1:]), prompts)
    drawn = jax.lax.map(draw, (parts, jax.random.split(key, calls)))
    return jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:]), drawn), {}


def with_top(policy: Policy, rollout: Rollout, count: int) -> Rollout:
    """Add the `count` likeliest tokens at each position, for a policy with its own `sample`."""
    if not count:
        return rollout
    logp, tokens = jax.lax.top_k(jax.nn.log_softmax(policy.token_logits(rollout)), count)
    return rollout._replace(inputs={"top_tokens": tokens, "top_logp": logp})


def sampler(setup: Setup, state: State, prompts: Prompts, attempt: Array) -> Sampler:
    """A language model's sampler for one round, with slots for `sample_batch` groups."""
    policy, key, responses, greedy = _what_to_draw(setup, state, attempt)
    slots = setup.sizes.sample_batch and setup.sizes.sample_batch * responses
    made = running.sampler(policy, prompts, key, responses, greedy, slots, setup.sizes.platform)
    return dataclasses.replace(made, keep_top=setup.top_kept)


def _what_to_draw(setup: Setup, state: State, attempt: Array) -> tuple[Any, Array, int, Array]:
    """The policy that samples, its key, the responses to each prompt, and which are greedy."""
    policy = setup.policy if setup.method.offline else setup.policy.replace(params=state.params)
    key = state.key(Use.SAMPLE, order.position(setup, state, attempt))
    responses = setup.needs.responses
    return policy, key, responses, jnp.arange(responses) >= setup.method.group


def learn(
    setup: Setup, state: State, experience: Experience, update: bool = True
) -> tuple[State, Experience, Metrics]:
    """Run the stages that the method needs on `experience`, and gather their metrics.

    With `update=False` the last stage, which is the policy's update, is left out.
    """
    metrics: Metrics = {}
    needed = stages(setup, experience)
    for stage in needed if update else needed[:-1]:
        state, experience, own = stage.run(setup, state, experience)
        metrics |= own
    return state, experience, metrics
