"""Choose the source of rollouts that a task and a method need."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from jaxrl_llm.data.known_columns import columns_of
from jaxrl_llm.episodes.data import encoded
from jaxrl_llm.errors import require
from jaxrl_llm.method import Method, privileged_columns
from jaxrl_llm.policies import LanguageModel, Policy
from jaxrl_llm.policies.limits import Unset
from jaxrl_llm.rollouts.compiler import RunCompiler
from jaxrl_llm.rollouts.device_source import DeviceSource
from jaxrl_llm.rollouts.offline_source import OfflineSource
from jaxrl_llm.rollouts.source import RolloutSource
from jaxrl_llm.rollouts.text_source import TextSource
from jaxrl_llm.run import checks
from jaxrl_llm.run.progress import Progress
from jaxrl_llm.step.mixture import Mixture
from jaxrl_llm.step.setup import Needs, Setup
from jaxrl_llm.step.sizes import Sizes
from jaxrl_llm.tasks import DeviceTask, TextTask, columns, limits
from jaxrl_llm.tasks.encoded import Encoded
from jaxrl_llm.tasks.given import Given
from jaxrl_llm.tasks.privileged import Privileged, has_text
from jaxrl_llm.tasks.text import for_held_out, notes_for


def with_limits(
    policy: Policy,
    teacher: Policy | None,
    task: TextTask | DeviceTask,
    methods: Sequence[Method],
    stored: Mapping[str, Any],
    progress: Progress,
) -> Policy:
    """The policy with length limits that suit these methods and the task, where it has none."""
    offline = [x for x in methods if x.offline and not getattr(task, "rewards", None)]
    paired = any(Needs.of(method).pairs for method in offline)
    options = {"given": bool(offline), "paired": paired}
    options["privileged"] = any(map(privileged_columns, methods))
    fitted = limits.fitted(policy, task, **options, teacher=teacher, stored=stored)
    if isinstance(policy.max_new_tokens, Unset):
        progress.once(f"A response may have {fitted.max_new_tokens:,} tokens (max_new_tokens).")
    return fitted


class Sources:
    """Makes a source for each method. Text is tokenised once for all that read it the same way."""

    def __init__(
        self,
        policy: Policy,
        teacher: Policy | None,
        task: TextTask | DeviceTask,
        steps: int,
        progress: Progress,
    ) -> None:
        self._teacher = teacher
        self._policy, self._task, self._steps, self._progress = policy, task, steps, progress
        self._encoded = functools.cache(self._encode)
        self._privileged = functools.cache(Privileged)

    def _encode(self, held_out: bool, offline: bool, paired: bool, traces: bool) -> Any:
        task = self._task
        assert isinstance(task, TextTask)
        rows = task.held_out if held_out else task.rows
        if not rows:
            return None
        if held_out:
            task = for_held_out(task)
        data: Encoded
        if offline:
            data = Given(task, rows, self._policy, paired)
            if traces:
                data.require_traces()
        else:
            data = encoded(task, rows, self._policy, traces)
        for note in data.notes:
            self._progress.once(f"Held out: {note}" if held_out else note)
        return data

    def make(
        self,
        method: Method,
        policy: Policy,
        sizes: Sizes,
        compiler: Callable[[Setup, Progress], RunCompiler],
    ) -> RolloutSource:
        """`policy` is the one that the text is tokenised for, perhaps with LoRA adapters added."""
        task, progress = self._task, self._progress
        setup = Setup.of(
            method, policy, teacher=self._teacher, sizes=sizes, reward_names=task.reward_names
        )
        checks.check_policies(setup, progress)
        if isinstance(task, DeviceTask):
            named = columns.of_task(task, method).numbers
            setup = setup.replace(task=task, num_prompts=task.size, columns=named)
            return DeviceSource(compiler(setup, progress))

        read = {*setup.needs.own_inputs, *privileged_columns(method).values()}
        for note in notes_for(task, read):
            progress.once(note)
        offline = method.offline and not task.rewards
        ungraded = not (method.offline or task.rewards)
        if ungraded and not method.collect and {"completion", "chosen"} & {*columns_of(task.rows)}:
            progress.once(
                "Note: this method samples its own responses, so the data's are not read."
            )
        paired = offline and setup.needs.pairs
        data = self._encoded(False, offline, paired, "thinking" in setup.needs.inputs)
        held_out = self._encoded(True, offline, paired, False)
        setup = setup.replace(num_prompts=data.size, fixed_responses=offline, ungraded=ungraded)
        setup = setup.replace(mixture=Mixture.of(task, data.rows))
        numbers, texts = columns.of_rows(data.rows, method)
        setup, informed = setup.replace(columns=numbers), self._informed(method, data)
        if offline:
            return OfflineSource(compiler(setup, progress), data, held_out, informed)
        source = TextSource(
            compiler(setup, progress),
            data,
            held_out,
            self._steps,
            informed,
            columns.TextColumns(data, texts, progress.once),
        )
        if source.collected:  # so what it attaches is known, and any other name must be a column
            columns.of_rows(data.rows, method, source.collected.rollout.inputs or {})
        if held_out and "teacher" in informed:
            column, *settings = informed["teacher"].settings
            if has_text(held_out.rows, column):
                source.held_out_informed = self._privileged(held_out, column, *settings)
            else:
                require(
                    task.rewards,
                    f"The held-out rows have no {column} for the teacher to see, and there is no "
                    "reward to score them by. Give them that column, or give a reward.",
                )
        return source

    def _informed(self, method: Method, data: Encoded) -> dict[str, Privileged]:
        """The prompts of a privileged critic and of a privileged teacher, if there are those."""
        found = {}
        for who, column in privileged_columns(method).items():
            reader = self._teacher if who == "teacher" and self._teacher else self._policy
            assert isinstance(reader, LanguageModel)
            found[who] = self._privileged(data, column, who, reader.config.context)
            for note in found[who].notes:
                self._progress.once(note)
        return found
