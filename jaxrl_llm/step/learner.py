"""The step from start to finish: choose prompts, sample, grade, and run the stages.

Start with `step`, which calls `collect` for graded responses and `learn` to train on them. A text
task is graded in Python, so `rollouts/collect.py` calls the same pieces one by one.

Shapes: P prompts, G responses to each, T tokens in a response, K rewards.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxrl_llm.errors import InputError
from jaxrl_llm.method import privileged_columns
from jaxrl_llm.rollout import Prompts
from jaxrl_llm.step import collecting, critic, inputs, lag, order
from jaxrl_llm.step.experience import Experience, select
from jaxrl_llm.step.metrics import Metrics, monitors, of_sampling
from jaxrl_llm.step.requests import Answer, Lookup, ResponseRequest
from jaxrl_llm.step.responding import respond, sample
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
    return with_queue(setup, initial(setup, seed))


def with_queue(setup: Setup, state: State) -> State:
    """With a lag on a device task, add the batches that the next steps will train on."""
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
    watched = {} if setup.method.collect else monitors(setup, state, experience.rollout)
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
        key = state.key(Use.REWARD, order.position(setup, state, attempt))
        if method.collect:
            return _own_round(setup, state, prompts, attempt, key, earlier)
        rollout, used = sample(setup, state, prompts, attempt)
        return select(setup, graded(task, rollout, key), earlier, used)

    def has_ties(experience: Experience) -> Array:
        return ~experience.kept.all() & (experience.rounds < method.sampling_rounds)

    experience = add_round(None)
    if method.sampling_rounds > 1:
        experience = jax.lax.while_loop(has_ties, add_round, experience)
    return informed(setup, experience)


def informed(setup: Setup, experience: Experience) -> Experience:
    """Add a device task's privileged prompts, for a critic or a teacher that has none yet."""
    for who in privileged_columns(setup.method):
        if getattr(experience, name := f"{who}_prompts") is None:
            if setup.task is None:
                raise InputError(f"This {who} is privileged, so update needs its {name}.")
            prompts: Any = setup.task.privileged_prompts(experience.rollout.prompts.ids)
            experience = experience._replace(**{name: prompts})
    return experience


def example(setup: Setup) -> Experience:
    """The shapes of what `collect` gives."""
    found: Experience = jax.eval_shape(lambda x: collect(x, initial(x, jnp.uint32(0))), setup)
    return found


def _own_round(
    setup: Setup,
    state: State,
    prompts: Prompts,
    attempt: Array,
    reward_key: Array,
    earlier: Experience | None,
) -> Experience:
    """A round that the method's own `collect` makes. Its calls of the engine are traced too."""
    task = setup.task
    assert task is not None

    def answer(request: ResponseRequest | Lookup) -> Answer:
        if isinstance(request, Lookup):
            return Answer(task.prompts(request.ids))
        rollout, used = respond(setup, state, request, attempt)
        rollout = graded(task, rollout, request.call.own(reward_key))
        return Answer(rollout.prompts, rollout, used)

    made = collecting.run(setup, state, prompts, attempt, answer)
    watched = monitors(setup, state, made.first_sampled or made.rollout)
    return select(setup, made.rollout, earlier, made.metrics | watched, made.sampled)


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
