"""Find what is wrong with a set-up, or idle in it, before anything is loaded or compiled."""

import dataclasses
import inspect
import numbers
from typing import Any

from jaxrl_llm import _by_name, methods
from jaxrl_llm._stats import is_zero
from jaxrl_llm.advantages import Stateful
from jaxrl_llm.errors import InputError, require, require_counts
from jaxrl_llm.losses.algebra import active_terms
from jaxrl_llm.method import Method, is_stale, rescores, with_defaults
from jaxrl_llm.models import layout
from jaxrl_llm.named_inputs import BY_TOP_TOKEN, OF_TEACHER, of_shape
from jaxrl_llm.policies import LanguageModel, Policy, filters, running
from jaxrl_llm.policies.small import Choices, Controller
from jaxrl_llm.run import trackers
from jaxrl_llm.run.dry_run import NO_OWN_INPUTS, OwnInputs, dry_run, terms_that_compare
from jaxrl_llm.run.lane_groups import LaneGroup, check_traceable
from jaxrl_llm.run.loop import Timetable, extra_arguments
from jaxrl_llm.run.progress import Progress
from jaxrl_llm.step import collecting
from jaxrl_llm.step.setup import MAX_PROMPTS, MAX_RESPONSES, Needs, Setup
from jaxrl_llm.step.sizes import ceil_div, training_devices
from jaxrl_llm.tasks import DeviceTask, TextTask, columns
from jaxrl_llm.tasks.text import require_unmerged
from jaxrl_llm.tasks.toys.arithmetic import right_sum

MAX_LAG = 1000
_OF_SAMPLES = {"old_logp", "sampler_logp", "greedy_rewards", "values"} | of_shape(BY_TOP_TOKEN)


def check_task(task: Any) -> None:
    require(
        isinstance(task, TextTask | DeviceTask),
        f"task must come from jaxrl_llm.tasks, not be a {type(task).__name__}.",
    )


def check_method(method: Method, task: TextTask | DeviceTask, has_teacher: bool = False) -> None:
    """Refuse a method that cannot learn from the task. This needs no model."""
    check_task(task)
    require(
        method.prompts <= MAX_PROMPTS and method.prompts * method.group <= MAX_RESPONSES,
        f"A step of {method.prompts:,} prompts with {method.group:,} responses each is over the "
        f"limit of {MAX_PROMPTS:,} prompts and {MAX_RESPONSES:,} responses. `prompts` is the size "
        "of one step, not of the data set: lower it or `group`, and raise `steps`.",
    )
    needs = Needs.of(method)
    require_teacher(method, has_teacher)
    _check_sampling(method, task)
    if isinstance(task, TextTask):
        require_unmerged(task, needs.own_inputs)
    if isinstance(task, TextTask) and not task.rewards:
        require(
            not needs.rewards or (method.offline and not needs.inputs & _OF_SAMPLES),
            f"{method.name} learns from the rewards of its own samples, and this task has no "
            "reward. Give data with answers or a reward (--reward). For data with responses, use "
            "dpo, simpo, bvpo or sft.",
        )
        require(
            method.offline or has_teacher or method.teacher_sees or not task.held_out,
            "Held-out prompts need a reward or a teacher to be scored by. Give one, or drop them.",
        )
    else:
        require(
            method.group > 1 or method.collect or not needs.pairs,
            "A pair is the best and the worst of a group, so group must be 2 or more.",
        )
    _check_names(method, task)


def _check_names(method: Method, task: TextTask | DeviceTask) -> None:
    """Refuse a function that names what is neither an input nor a column of the data."""
    found = columns.of_task(task, method)
    for name, function in with_defaults(method).items():
        require(
            name not in {*found.numbers, *found.texts},
            f"The method reads the column {name}, which would also replace the default of "
            f"{function}'s {name}. Remove that default, or bind it with functools.partial.",
        )
    unknown = Needs.of(method).own_inputs - {*found.numbers, *found.texts}
    if method.collect:  # which may attach what the other functions name
        require(
            len(inspect.signature(method.collect).parameters) >= 2,
            f"The collect function {_by_name.name_of(method.collect)} must take (engine, prompts).",
        )
        unknown &= _by_name.reads(method.collect, 2)
    if not unknown:
        return
    listed = f" The data's columns are: {x}." if (x := columns.names(task)) else ""
    require(
        not method.collect,
        f"The collect function {_by_name.name_of(method.collect)} takes "
        f"{', '.join(sorted(unknown))}, which is no column of the data, no variable and none of "
        f"{', '.join(collecting.INPUT_NAMES)}.{listed}",
    )
    try:
        dry_run(method, len(task.reward_names), size_of(task), OwnInputs.of(found.numbers))
    except InputError as error:
        raise InputError(f"{error}{listed}") from None


def try_group(group: LaneGroup, objectives: int, num_prompts: int, own: OwnInputs) -> None:
    """Run the method's own code without a model, so that it raises what it would in training."""
    dry_run(group.fullest, objectives, num_prompts, own)
    if group.lanes[0].numbers:
        check_traceable(group, objectives, num_prompts, own)


def _check_sampling(method: Method, task: TextTask | DeviceTask) -> None:
    """Refuse ways of getting responses that do not go together."""
    require(method.lag <= MAX_LAG, f"lag must be at most {MAX_LAG:,}.")
    most = min(MAX_PROMPTS, MAX_RESPONSES // method.group)
    require(method.carry <= most, f"carry must be at most {most:,}.")
    if isinstance(task, DeviceTask):
        require(not method.carry, "carry needs a text task, whose responses differ in length.")
        return
    has_own_responses = method.offline and not task.rewards
    require(
        not (task.has_episodes and has_own_responses),
        f"{method.name} trains on the data's own responses here, so it plays no episodes. Remove "
        "the tools and the environment. --all-turns trains on each reply of a conversation.",
    )
    require(
        not (method.collect and has_own_responses),
        f"{method.name} trains on the data's own responses here, so it has nothing to collect. Set "
        "offline=False, and take those responses with engine.given.",
    )
    require(
        not task.all_turns or (has_own_responses and not Needs.of(method).pairs),
        "all_turns is for sft on conversations. In an episode, every turn is trained on anyway.",
    )
    require(
        not (method.carry and task.has_episodes),
        "carry cannot keep an unfinished episode, since a checkpoint cannot hold its environment. "
        "Use lag, or bound the episodes with max_turns and max_turn_tokens.",
    )


def check_sampler_devices(count: int | None, method: Method, task: TextTask | DeviceTask) -> None:
    require(
        count is None or (method.lag and isinstance(task, TextTask)),
        "sampler_devices needs a text task and a lag (--set lag=1). Without one, the two sets of "
        "devices would only wait for each other.",
    )
    require(
        count is None or not (method.carry and method.keep_cache),
        "A checkpoint cannot hold the cache of devices that only sample. Remove keep_cache.",
    )
    training_devices(count)


def size_of(task: TextTask | DeviceTask) -> int:
    return task.size if isinstance(task, DeviceTask) else len(task.rows)


def require_teacher(method: Method, has_teacher: bool) -> None:
    named = " and ".join(sorted(Needs.of(method).inputs & OF_TEACHER))
    require(
        has_teacher or method.teacher_sees or not named,
        f"{method.name} reads {named}, so it needs a teacher (--teacher MODEL, or teacher=). For "
        "the policy to teach itself, set teacher_sees to a column of the data.",
    )


def check_policies(setup: Setup, progress: Progress) -> None:
    """Refuse a model that the mesh does not divide, or a teacher that cannot read its tokens."""
    policy, teacher = setup.policy, setup.teacher
    require_teacher(setup.method, teacher is not None)
    require(isinstance(policy, Policy), f"policy must be a Policy, not {type(policy).__name__}.")
    require(
        teacher is None or isinstance(teacher, Policy),
        "teacher must be a Policy, such as policies.language_model(NAME), not "
        f"{type(teacher).__name__}.",
    )
    if "sampling_mask" in setup.needs.inputs:
        filters.check_kept(policy, setup.top_kept)
    require(
        not (setup.method.teacher_sees and isinstance(teacher or policy, Choices | Controller)),
        "This task's small policy does not read its prompt's tokens, so as a teacher it would gain "
        "nothing from teacher_sees. Use a language model.",
    )
    if is_stale(setup.method) and isinstance(policy, LanguageModel):
        require(
            running.has_slots(policy),
            "lag and carry need a language model's own sample, which this policy replaces.",
        )
    for model in (policy, teacher):
        if isinstance(model, LanguageModel) and setup.sizes.mesh:
            layout.check(model.config, setup.sizes.mesh.shape)
    if not (isinstance(policy, LanguageModel) and isinstance(teacher, LanguageModel)):
        return
    if policy.tokenizer and teacher.tokenizer:
        policy.tokenizer.require_same_ids(teacher.tokenizer)
    require(
        teacher.vocabulary >= policy.vocabulary,
        f"The teacher has {teacher.vocabulary} tokens and the policy {policy.vocabulary}. Use a "
        "teacher with the same tokenizer.",
    )
    longest = (policy.max_prompt_tokens or 0) + policy.max_new_tokens
    require(
        longest <= teacher.config.context,
        f"A prompt and its response may have {longest} tokens, and the teacher's context holds "
        f"{teacher.config.context}. Lower max_prompt_tokens or max_new_tokens.",
    )
    ours, theirs = policy.stop_ids, teacher.stop_ids
    if set(ours) == set(theirs) and policy.tokenizer and teacher.tokenizer:
        # A base model is stopped at its template's end of turn too, but has not learnt to write it.
        ours, theirs = policy.tokenizer.own_stop_ids, teacher.tokenizer.own_stop_ids
    if set(ours) != set(theirs):
        progress.warn(
            f"The policy stops at the tokens {list(ours)} and the teacher at "
            f"{list(theirs)}. If the teacher never ends a response as the policy does, "
            "responses grow longer: watch `length` and `truncated`."
        )


def for_terms(
    setup: Setup,
    prompt_length: int | None = None,
    progress: Progress | None = None,
    own: OwnInputs = NO_OWN_INPUTS,
) -> Setup:
    """`setup`, keeping groups whole in its micro-batches if a loss term compares responses.

    A term whose value would still depend on how a minibatch is cut is refused. Given the
    longest `prompt_length`, a run that happens to cut nothing gets only a warning.
    """
    method, sizes, needs = setup.method, setup.sizes, setup.needs
    found = terms_that_compare(method, len(setup.reward_names) or 1, setup.num_prompts, own)
    count, group = needs.prompts, 2 if needs.pairs else method.group
    if own.collected:
        count, group, _ = own.collected.mask.shape
    minibatch = ceil_div(count, method.minibatches)
    shape = minibatch, group, setup.policy.max_new_tokens
    prompts, responses = sizes.grid(prompt_length or 1, shape, needs.pairs)
    is_cut = {
        "group": responses < group,
        "batch": responses < group or not prompt_length or prompts * sizes.data_shards < minibatch,
    }
    for name, reach in found.items():
        message = (
            f"The loss term {name} compares responses across the {reach}, as a mean or a quantile "
            "does. A term sees one micro-batch at a time, so its value would change with "
            "micro_batch. Compute that statistic once for the whole rollout, from inputs such as "
            "old_logp or old_entropy: per_token(term).with_inputs(NAME=function), or "
            ".weighted(function)."
        )
        if is_cut.get(reach):
            raise InputError(message)
        if progress and reach == "batch":
            progress.warn(f"{message} This run is small enough to have only one micro-batch.")
    return setup.replace(sizes=dataclasses.replace(sizes, whole_groups=bool(found)))


def check_timetable(task: Any, schedule: Timetable) -> None:
    counts = ("steps", "checkpoint_every", "keep_checkpoints", "eval_every", "patience")
    require_counts(**{name: getattr(schedule, name) for name in counts})
    require_counts(eval_samples=schedule.eval_samples or None)
    minutes = schedule.checkpoint_minutes
    require(
        isinstance(minutes, numbers.Real) and minutes > 0,
        f"checkpoint_minutes must be above 0, not {minutes!r}. With inf, only steps count.",
    )
    trackers.check(schedule.track)
    require(
        getattr(task, "held_out", None) or not (schedule.eval_every or schedule.eval_samples),
        "eval_every and eval_samples need held-out prompts (--held-out).",
    )
    require(
        schedule.eval_every or not (schedule.keep_best or schedule.patience),
        "keep_best and patience compare held-out scores, so they need eval_every (--eval-every) "
        "and held-out prompts (--held-out).",
    )
    require(
        isinstance(schedule.callbacks, list | tuple) and all(map(callable, schedule.callbacks)),
        "callbacks must be a list of functions, as in [lambda step, metrics: ...].",
    )
    for callback in schedule.callbacks:
        try:
            inspect.signature(callback).bind(0, {}, **dict.fromkeys(extra_arguments(callback)))
        except TypeError:
            raise InputError(
                f"The callback {_by_name.name_of(callback)} must take (step, metrics), and may "
                "also name policy and lane."
            ) from None
        except ValueError:  # a built-in function such as print has no signature to check
            continue


def _has_default_clipping(method: Method) -> bool:
    """Whether this is a built-in method, with its own bounds and its own number of updates."""
    if method.name.replace("-", "_") not in methods.__all__:
        return False
    usual = methods.named(method.name)()
    for name, default in usual.hyperparameters.items():
        value = method.hyperparameters.get(name)
        is_same = type(value) is type(default) and value == default  # a swept one is an array
        if (name.startswith("eps_") or "clip" in name) and not is_same:
            return False
    return method.minibatches * method.epochs == usual.minibatches * usual.epochs == 1


def idle_parts(setup: Setup, steps: int) -> list[str]:
    """Notes on what the user has asked of the method and cannot act in this run."""
    method, needs, size = setup.method, setup.needs, setup.num_prompts
    notes = []
    updates = min(method.minibatches, method.prompts) * method.epochs
    is_from_sampler = is_stale(method) and method.importance_cap is None and not method.rescore
    is_idle = updates == 1 and "old_logp" in method.loss.inputs and not is_from_sampler
    if is_idle and not _has_default_clipping(method):
        notes.append(
            "Note: with one update per rollout the ratio is 1 up to rounding, so clipping cannot "
            "act. Raise minibatches or epochs to study it."
        )
    drawn = steps * method.prompts * method.sampling_rounds
    is_quick_start = setup.reward_names == (right_sum.__name__,)
    repeats = drawn > size or (setup.mixture and setup.mixture.shares)
    if isinstance(method.advantage, Stateful) and not (repeats or is_quick_start):
        notes.append(
            f"Note: this run draws at most {drawn} of {size} prompts and so repeats none; the "
            "advantage's history cannot act. Train for longer or on fewer rows to study it."
        )
    if method.critic and method.critic.warmup_steps >= steps:
        notes.append(
            f"Note: the critic warms up for {method.critic.warmup_steps:g} steps, so the policy "
            "will not change in this run. Train for longer, or lower critic_warmup."
        )
    if (setup.teacher is not None or method.teacher_sees) and not needs.inputs & OF_TEACHER:
        notes.append(
            "Note: this method does not learn from the teacher, whose kl_teacher is only logged. "
            "To add its term, set distill_coef (--set distill_coef=1)."
        )
    if method.truncated_softmax and not filters.has_filter(setup.policy):
        notes.append("Note: truncated_softmax changes nothing without top_k (--top-k).")
    moves = not is_zero(method.reference_share)
    if (moves or method.reference_every) and not needs.moving_reference:
        notes.append(
            "Note: the reference does not move. That needs a reference_share above 0, and a term "
            "that reads ref_logp, such as a KL term."
        )
    compares = any({"old_logp", "sampler_logp"} <= x.inputs for x in active_terms(method.loss))
    if compares and not rescores(method):
        notes.append(
            "Note: old_logp is the sampler's own, so importance weights between the two are all 1. "
            "Set rescore=true to take it from the trainer."
        )
    return notes
