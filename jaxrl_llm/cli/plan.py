"""What the `plan` command does with its flags."""

from typing import Any

import jax

import jaxrl_llm
from jaxrl_llm import settings
from jaxrl_llm.cli import inputs, values
from jaxrl_llm.cli.flags import PlanCommand
from jaxrl_llm.cli.named_models import model_options
from jaxrl_llm.errors import require
from jaxrl_llm.settings import LaneLimits
from jaxrl_llm.sweeps.grid import Grid


def _methods(flags: PlanCommand) -> tuple[Any, dict[str, Any]]:
    """A run's method, or a sweep's methods with the other keywords that describe it."""
    names = [name for x in (flags.method, *flags.methods) if x for name in x.split(",")]
    limits = settings.values(flags, LaneLimits)
    has_limits = any(x is not None for x in limits.values())
    if not (flags.methods or len(names) > 1 or flags.grid or flags.seeds != 1 or has_limits):
        return inputs.method(flags), {}
    names, grid, common = names or ["grpo"], values.grid(flags.grid), inputs.method_settings(flags)
    with values.blaming(names):
        recipes = [values.method(name) for name in names]
        Grid.checked(recipes, grid, flags.seeds, common).programs()
    return recipes, {"grid": grid, "seeds": flags.seeds, **limits, **common}


def plan(flags: PlanCommand) -> int:
    """The exit status is 1 if the set-up that was given, or else every one tried, does not fit."""
    require(flags.task in (None, "arithmetic"), "A plan is for a language model. Remove --task.")
    require(
        flags.sampler_devices is None,
        "A plan is for devices that both sample and train. Remove --sampler-devices, and give the "
        "--topology of those that train.",
    )
    options = model_options(flags)
    sizes = {
        name: options.pop(name)
        for name in ("max_prompt_tokens", "max_new_tokens", "lora_rank")
        if name in options
    }
    options = {name: x for name, x in options.items() if name not in ("lora_alpha", "stop")}
    jax.config.update("jax_platforms", "cpu")  # the process only plans, so it claims no device
    jax.config.update("jax_enable_compilation_cache", False)  # it cannot load what has no device
    method, of_sweep = _methods(flags)
    tried = jaxrl_llm.plan(
        method,
        flags.model,
        flags.topology,
        mesh=values.mesh(flags.mesh),
        micro_batch=flags.micro_batch,
        sample_batch=flags.sample_batch,
        rewards=len(flags.reward) or 1,
        teacher=flags.teacher,
        policy_options=options,
        mean_prompt_tokens=flags.mean_prompt_tokens,
        mean_new_tokens=flags.mean_new_tokens,
        length_spread=flags.length_spread,
        steps=flags.steps,
        compile=flags.compile,
        **sizes,
        **of_sweep,
    )
    print(*tried, sep="\n", end="\n" * bool(tried))
    if not tried:
        print(f"No mesh of {flags.topology} divides the prompts and the model. Change --prompts.")
        return 1
    if not tried[-1].fits:
        lora = "" if sizes.get("lora_rank") else ", --lora-rank"
        print(f"Found nothing that fits {flags.topology}. Use more chips{lora} or shorter lengths.")
        return 1
    print(f"{'Sweep' if of_sweep else 'Train'} with: {str(tried[-1]).splitlines()[0]}")
    return int(bool(flags.mesh) and not tried[0].fits)
