"""What each command calls. Whatever is cheap to check comes before the model is loaded."""

import datetime
import os
from pathlib import Path

import jax
import platformdirs

import jaxrl_llm
from jaxrl_llm.cli import inputs, values
from jaxrl_llm.cli.flags import Sweep, Train
from jaxrl_llm.errors import require
from jaxrl_llm.method import configure
from jaxrl_llm.training.checks import rehearse
from jaxrl_llm.training.grid import Grid
from jaxrl_llm.training.progress import Progress
from jaxrl_llm.training.settings import Settings, require_counts, require_seed


def _new_folder(name: str) -> Path:
    return Path("runs") / f"{name}-{datetime.datetime.now():%Y%m%d-%H%M%S}"


def _train(flags: Train, progress: Progress) -> None:
    task, mesh = inputs.task(flags), values.mesh(flags.mesh)
    steps = inputs.steps(flags, task)
    require_counts(steps=steps, checkpoint_every=flags.checkpoint_every)
    require_seed(flags.seed)
    sizes = Settings.checked(flags.prompts, flags.group, flags.micro_batch, mesh)
    with values.blaming([flags.method]):
        method = configure(values.method(flags.method), **inputs.method_settings(flags))
        rehearse(method, sizes, len(task.reward_names))
    policy, out = inputs.policy(flags, task, progress), flags.out or _new_folder(method.name)
    progress.say(f"Training with {method.name} into {out}")
    names = ("prompts", "group", "seed", "micro_batch", "checkpoint_every")
    options = {name: getattr(flags, name) for name in names}
    recipe = inputs.at_task_rate(flags, method, method)
    jaxrl_llm.train(recipe, policy, task, steps=steps, mesh=mesh, out=out, **options)
    progress.say(f"Done. The report is {out / 'report.html'}")


def _sweep(flags: Sweep, progress: Progress) -> None:
    task, settings = inputs.task(flags), inputs.method_settings(flags)
    steps = inputs.steps(flags, task)
    require_counts(steps=steps, max_lanes=flags.max_lanes)
    axes = values.assignments("--grid", [text for given in flags.grid for text in given])
    grid = {name: values.literals(text) for name, text in axes.items()}
    require("method" not in grid, "To compare methods, list them: jaxrl-llm sweep grpo bnpo ...")
    names = [name for given in flags.methods for name in given.split(",")]
    settings |= {"prompts": flags.prompts, "group": flags.group}
    with values.blaming(names):
        recipes = [values.method(name) for name in names]
        layout = Grid.checked(recipes, grid, flags.seeds, settings)
        programs = layout.programs(flags.micro_batch, len(task.reward_names))
    examples = {id(program.recipe): program.example for program in programs}
    recipes = [inputs.at_task_rate(flags, recipe, examples[id(recipe)]) for recipe in recipes]
    policy, out = inputs.policy(flags, task, progress), flags.out or _new_folder("sweep")
    kept = ("seeds", "micro_batch", "max_lanes", "memory_gb")
    settings |= {name: getattr(flags, name) for name in kept}
    runs = jaxrl_llm.sweep(
        recipes, policy, task, steps=steps, grid=grid, keep_policies=False, out=out, **settings
    )
    titles = {"reward": "Reward over the last tenth of the steps", "held_out": "Held-out reward"}
    for metric in (name for name in titles if name in runs.metrics):
        print(f"{titles[metric]} (mean and 95% interval over seeds):")
        print(runs.summary(metric).to_string(index=False, float_format="{:.4g}".format, na_rep="-"))
    progress.say(f"Done. {out} holds results.csv, curves.png and grid.png")


def run(flags: Train | Sweep) -> None:
    if not jax.config.values["jax_compilation_cache_dir"]:
        jax.config.update("jax_compilation_cache_dir", platformdirs.user_cache_dir("jaxrl_llm"))
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    if isinstance(flags, Train):
        _train(flags, Progress())
    else:
        _sweep(flags, Progress())
