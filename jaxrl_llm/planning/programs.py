"""Compile a step's real programs at its largest shapes, from shapes alone."""

import functools
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl_llm.method import Method
from jaxrl_llm.models import Config, frozen
from jaxrl_llm.models.huggingface import hub, tensors
from jaxrl_llm.models.kernels import graphs
from jaxrl_llm.models.kernels.choice import for_platform
from jaxrl_llm.policies import LanguageModel, running
from jaxrl_llm.policies.limits import usual_new_tokens
from jaxrl_llm.policies.loading import read_config, settings_folder
from jaxrl_llm.rollout import Prompts
from jaxrl_llm.rollouts import replaying
from jaxrl_llm.rollouts.compiler import RunCompiler
from jaxrl_llm.run.dry_run import as_if_graded
from jaxrl_llm.run.progress import Progress
from jaxrl_llm.sampling.room import Loops
from jaxrl_llm.step import carry, learner, responding, update
from jaxrl_llm.step.distributions import Distributions
from jaxrl_llm.step.experience import Experience
from jaxrl_llm.step.requests import blank
from jaxrl_llm.step.setup import Setup
from jaxrl_llm.step.sizes import Sizes, ceil_div
from jaxrl_llm.step.state import State, initial
from jaxrl_llm.tasks import columns
from jaxrl_llm.text.tokenizer import Tokenizer

_UNITS = {"K": 2**10, "M": 2**20, "G": 2**30, "T": 2**40}

_PROMPT_WITHOUT_DATA = 1024  # tokens
MakeCompiler = Callable[[Setup, Progress], RunCompiler]


class Program(NamedTuple):
    name: str
    bytes: float  # on each chip, with all that a run keeps there
    compiled: Any  # None if the compiler ran out of memory


def prompt_without_data(config: Config, new_tokens: int) -> int:
    return max(1, min(_PROMPT_WITHOUT_DATA, config.context - new_tokens))


def blank_policy(
    model: str | Path,
    platform: str,
    *,
    max_new_tokens: int | None = None,
    max_prompt_tokens: int | None = None,
    lora_rank: int | None = None,
    **fields: Any,
) -> LanguageModel:
    """A model with shapes in place of weights, from its config alone."""
    folder = settings_folder(model)
    config = read_config(folder)
    may_think = not max_new_tokens and fields.get("thinking", True) and hub.has_tokenizer(folder)
    thinks = may_think and Tokenizer(folder).writes_traces
    new = max_new_tokens or int(usual_new_tokens(config, max_prompt_tokens, thinks))
    prompt = max_prompt_tokens or prompt_without_data(config, new)
    running.check_context(config, prompt, new)
    dtype = fields.setdefault("dtype", "float32" if platform == "cpu" else "bfloat16")
    fields.setdefault("attention", for_platform(platform, dtype))
    policy = LanguageModel(
        params=tensors.shapes(config),
        config=config,
        stop_ids=(0,),
        max_new_tokens=new,
        max_prompt_tokens=prompt,
        **fields,
    )
    if lora_rank is not None:
        policy = jax.eval_shape(lambda x: x.with_lora(lora_rank), policy)
    return policy


def blank_teacher(model: str | Path, policy: LanguageModel) -> LanguageModel:
    config = read_config(settings_folder(model))
    return policy.replace(params=tensors.shapes(config), config=config, base=None, lora_alpha=None)


def can_plan(policy: Any, teacher: Any) -> bool:
    """Whether both have a decoder's weights. A subclass of `LanguageModel` may have others."""

    def is_decoder(model: Any) -> bool:
        weights = isinstance(model, LanguageModel) and (model.base or model.params)
        return isinstance(weights, dict) and "embedding" in weights

    return is_decoder(policy) and (teacher is None or is_decoder(teacher))


def as_loaded(model: LanguageModel) -> LanguageModel:
    """`model` with its weights' shapes in the form that they have until they are trained."""
    if model.base is not None:
        return model
    return model.replace(params=frozen.shapes(model.params, model.dtype))


def _compiled(traced: Any, sizes: Sizes) -> Any:
    """With a run's options, but without trying many kernels for each fusion, which takes long."""
    assert sizes.mesh is not None
    device = sizes.mesh.devices.flat[0]
    options = graphs.options(traced, device)
    if device.platform == "gpu":
        options["xla_gpu_experimental_enable_fusion_autotuner"] = False
    lowered = traced.lower()
    try:
        return lowered.compile(options or None)
    except jax.errors.JaxRuntimeError as error:
        # With no card to try them on, XLA finds no kernel for some fused products, as a router's.
        if "No supported config" not in str(error):
            raise
        return lowered.compile(options | {"xla_gpu_enable_triton_gemm": False})


class Step:
    """The shapes that flow through one step. `policy` holds shapes in place of weights.

    `named` has the data's columns that the method names, if there is any data. A lane that is
    `in_sweep` leaves the starting weights on the devices, for the next batch of lanes.
    """

    def __init__(
        self,
        method: Method,
        policy: LanguageModel,
        objectives: int,
        teacher: LanguageModel | None = None,
        named: columns.NamedColumns | None = None,
        in_sweep: bool = False,
    ) -> None:
        numbers, self._texts = named or columns.guessed(method)
        policy, teacher = as_loaded(policy), teacher and as_loaded(teacher)
        self.method, self.policy, names = method, policy, tuple(map(str, range(objectives)))
        self.setup: Setup = Setup.of(
            method,
            policy,
            teacher=teacher,
            num_prompts=method.prompts,
            reward_names=names,
            columns={name: np.resize(x, method.prompts) for name, x in numbers.items()},
        )
        self.in_sweep = in_sweep
        self.state = jax.eval_shape(initial, self.setup, jnp.uint32(0))
        if not (self.setup.needs.start_weights or in_sweep):
            self.setup = self.setup.replace(policy=policy.replace(params=None))

    @property
    def configs(self) -> list[Config]:
        """The architectures of the policy and of any teacher."""
        models = self.policy, self.setup.teacher
        return [model.config for model in models if isinstance(model, LanguageModel)]

    def is_shared(self, model: Any) -> bool:
        """Whether a model's large weights are frozen ones, which a sweep's lanes would share."""
        starts = (x.params for x in (self.policy, self.setup.teacher) if x is not None)
        return model.base is not None or any(model.params is x for x in starts)

    def _prompts(self, count: int) -> Prompts:
        shape = count, self.policy.max_prompt_tokens or 1
        arrays: Any = np.zeros(shape[0], np.int32), np.zeros(shape, np.int32), np.ones(shape, bool)
        return Prompts(*arrays)

    @functools.cached_property
    def experience(self) -> Experience:
        """What the stages are given, found without tracing the sampler."""
        count, length = self.setup.needs.prompts, self.policy.max_new_tokens

        def made(setup: Setup) -> Experience:
            prompts = jax.tree.map(jnp.asarray, self._prompts(setup.needs.prompts))
            if self.method.collect:
                shapes = {
                    k: (count, *columns.cell_shape(x), length) for k, x in self._texts.items()
                }
                texts = {name: jnp.zeros(shape, jnp.int32) for name, shape in shapes.items()}
                found = replaying.with_blank_answers(setup, prompts, texts, has_traces=True)
            else:
                found = as_if_graded(setup, blank(setup, prompts, setup.needs.responses))
            # A teacher's own prompts are taken to be as long as the policy's limit.
            informed = found.rollout.prompts if self.method.teacher_sees else None
            return found._replace(teacher_prompts=informed)

        experience: Experience = jax.eval_shape(made, self.setup)
        return experience

    @functools.cached_property
    def models(self) -> dict[str, Any]:
        """The model that each stage runs, by the stage's name."""
        stages = learner.stages(self.setup, self.experience)
        return {stage.name: stage.model(self.setup, self.state) for stage in stages}

    @functools.cached_property
    def distributions(self) -> Distributions | None:
        """The models whose logits the update makes for the loss, if it names any."""
        return update.objective(self.setup, self.state).distributions

    @property
    def minibatches(self) -> int:
        """The updates in one pass over a rollout, of which there is at most one for each prompt."""
        return min(self.method.minibatches, self.method.prompts)

    def shape(self, parts: int) -> tuple[int, int, int]:
        """`[P, G, T]` of one of so many equal parts of what is trained on."""
        groups, group, length = self.experience.rollout.mask.shape
        return ceil_div(groups, parts), group, length

    def row_length(self, sizes: Sizes, parts: int) -> int:
        """The tokens in a packed row of such a part."""
        return sizes.row_length(
            self.policy.longest_prompt, self.shape(parts), self.setup.needs.pairs
        )

    def loops(self, sizes: Sizes) -> Loops:
        """The sizes of the sampler's caches and loops on one device.

        They are read from a real sampler, which is built from shapes and never run.
        """
        prompts, found = self._prompts(carry.groups_under_way(self.setup)), []

        def ask(setup: Setup, state: State) -> None:
            with running.tracing(setup.policy, sizes.mesh, sizes.platform):
                found.append(responding.sampler(setup, state, prompts, state.step).loops)

        jax.eval_shape(ask, self.setup.replace(sizes=sizes), self.state)
        return found[0]

    def traced(self, sizes: Sizes, make: MakeCompiler = RunCompiler) -> Iterator[tuple[str, Any]]:
        """The sampler and then each stage, by name, traced as a run or a sweep would trace them."""
        compiler = make(self.setup.replace(sizes=sizes), Progress(False))
        trace = functools.partial(compiler.traced, keep_unused=True)
        state, prompts, experience = jax.tree.map(
            lambda x: jax.ShapeDtypeStruct((*compiler.lanes, *x.shape), x.dtype),
            (self.state, self._prompts(carry.groups_under_way(self.setup)), self.experience),
        )
        yield "sampler", trace(learner.sample, state, prompts, state.step)
        for stage in learner.stages(self.setup, self.experience):
            traced = trace(stage.run, state, experience, donate=True)
            yield stage.name, traced
            _, experience, _ = traced.out_info

    def programs(
        self, sizes: Sizes, progress: Progress, make: MakeCompiler = RunCompiler
    ) -> Iterator[Program]:
        for name, traced in self.traced(sizes, make):
            try:
                with progress.compiling(f"the {name}"):
                    compiled = _compiled(traced, sizes)
            except jax.errors.JaxRuntimeError as error:
                if "RESOURCE_EXHAUSTED" not in str(error):
                    raise
                used = re.search(r"(?:Used|temporaries \(|allocate) ?([\d.]+)([KMGT])", str(error))
                yield Program(
                    name, float(used[1]) * _UNITS[used[2]] if used else float("inf"), None
                )
            else:
                m = compiled.memory_analysis()
                held = m.argument_size_in_bytes + m.output_size_in_bytes - m.alias_size_in_bytes
                yield Program(
                    name, held + m.temp_size_in_bytes + m.generated_code_size_in_bytes, compiled
                )
