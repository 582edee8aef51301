"""Choose the driver that a task needs."""

from collections.abc import Callable

import jax

from jaxrl_llm.errors import require
from jaxrl_llm.policies import Policy
from jaxrl_llm.tasks import DeviceTask, TextTask
from jaxrl_llm.tasks.encoded import Encoded
from jaxrl_llm.training.compiler import Compiler
from jaxrl_llm.training.driver import Driver
from jaxrl_llm.training.on_device import DeviceDriver
from jaxrl_llm.training.on_host import HostDriver
from jaxrl_llm.training.progress import Progress


def drivers_for(
    policy: Policy, task: TextTask | DeviceTask, progress: Progress
) -> Callable[[Compiler], Driver]:
    """A maker of drivers. A text task is tokenised once for all of them."""
    require(isinstance(policy, Policy), f"policy must be a Policy, not {type(policy).__name__}.")
    require(
        isinstance(task, TextTask | DeviceTask),
        f"task must come from jaxrl_llm.tasks, not be a {type(task).__name__}.",
    )

    def placed(compiler: Compiler) -> Policy:
        on_mesh: Policy = jax.device_put(policy, compiler.replicated)
        return on_mesh

    if isinstance(task, DeviceTask):
        return lambda compiler: DeviceDriver(compiler, placed(compiler), task, progress)
    data = Encoded(task, task.rows, policy)
    held_out = Encoded(task, task.held_out, policy) if task.held_out else None
    for kind, part in (("", data), ("held-out ", held_out)):
        if part and part.dropped:
            progress.say(
                f"Dropped {part.dropped} of {part.dropped + part.size} {kind}prompts for being "
                f"longer than max_prompt_tokens ({part.limit})."
            )
    if data.untemplated:
        progress.say(
            "Note: the prompts go to the model as plain text, without its chat template. "
            "Use --chat (chat=True) to send each as a user's message."
        )
    return lambda compiler: HostDriver(compiler, placed(compiler), task, progress, data, held_out)
