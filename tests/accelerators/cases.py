"""The real sampler and update at real models' widths, cut to two layers, for absent devices.

The widths are those of Qwen2.5-1.5B, Qwen3-30B-A3B, Qwen3.5-4B and Gemma 3 4B.
"""

import dataclasses
import functools
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any
from unittest import mock

import jax
import thunks
from hlo import Module

from jaxrl_llm import methods
from jaxrl_llm.models import Config, layout
from jaxrl_llm.models.architecture import AttentionLayer, DeltaLayer
from jaxrl_llm.models.huggingface import tensors
from jaxrl_llm.models.kernels import catalogue, choice, graphs
from jaxrl_llm.models.kernels.choice import for_platform
from jaxrl_llm.planning.chips import Topology
from jaxrl_llm.planning.estimates import Layout
from jaxrl_llm.planning.programs import Step
from jaxrl_llm.planning.topology import devices_of, without_devices
from jaxrl_llm.policies import LanguageModel
from jaxrl_llm.step.sizes import Sizes

_QWEN = {"vocab_size": 151_936, "layers": 2, "head_dim": 128, "context": 32_768}
DENSE = Config(**_QWEN, width=1536, mlp_width=8960, heads=12, kv_heads=2, qkv_bias=True)
"""Qwen2.5-1.5B's sizes."""
SPARSE = Config(
    **_QWEN,
    **{"width": 2048, "mlp_width": 768, "heads": 32, "kv_heads": 4, "qk_norm": True},
    **{"experts": 128, "active_experts": 8, "tied": False},
)
"""Qwen3-30B-A3B's."""
QWEN3_5 = Config(
    **_QWEN | {"vocab_size": 248_320, "head_dim": 256},
    **{"width": 2560, "mlp_width": 9216, "heads": 16, "kv_heads": 4, "qk_norm": True},
    **{"gated_attention": True, "norm_offset": 1.0, "rotated_share": 0.25},
    pattern=(DeltaLayer(16, 32, 128, 128, 4), AttentionLayer(DENSE.rope)),
)
"""Qwen3.5-4B's, with a layer of each kind."""
GEMMA3 = Config(
    **_QWEN | {"vocab_size": 262_208, "head_dim": 256},
    **{"width": 2560, "mlp_width": 10_240, "heads": 8, "kv_heads": 4, "qk_norm": True},
    **{"output_norms": True, "norm_offset": 1.0, "activation": "gelu", "embedding_scale": 50.6},
    pattern=(AttentionLayer(DENSE.rope, 1024), AttentionLayer(DENSE.rope)),
)
"""Gemma 3 4B's, likewise."""
SHAPES = {"dense": DENSE, "experts": SPARSE, "Qwen3.5": QWEN3_5, "Gemma 3": GEMMA3}
# With no card to tune on, XLA can compile deterministic products only as calls of cuBLAS.
_DETERMINISTIC = {"xla_gpu_exclude_nondeterministic_ops": True, "xla_gpu_enable_triton_gemm": False}
PROMPT, NEW = 1024, 5200  # no width of any model is between that and their sum


@dataclasses.dataclass(frozen=True, eq=False)
class Case:
    topology: str
    config: Config
    mesh: Mapping[str, int]
    prompts: int = 32
    group: int = 16
    options: Mapping[str, Any] = dataclasses.field(default_factory=dict)  # the policy's
    device_bytes: float | None = None  # in place of the chip's
    triton: bool = True  # whether to use Triton's kernels, if this JAX has them
    sample_batch: int | None = None
    exact_kl: bool = False  # whether the loss reads the logits of the policy and of its reference

    def axis(self, name: str) -> int:
        return self.mesh.get(name, 1)

    @functools.cached_property
    def step(self) -> Step:
        platform = Topology.named(self.topology).chip.platform
        options = {"attention": for_platform(platform, "bfloat16"), "shapes": "fixed"}
        policy = LanguageModel(
            params=tensors.shapes(self.config),
            config=self.config,
            stop_ids=(0,),
            dtype="bfloat16",
            max_prompt_tokens=PROMPT,
            max_new_tokens=NEW,
            **options | self.options,
        )
        recipe = methods.dr_grpo if self.group > 1 else methods.reinforce
        if self.exact_kl:
            recipe = functools.partial(methods.grpo, kl_estimator="exact")
        return Step(recipe(prompts=self.prompts, group=self.group), policy, 1)

    @functools.cached_property
    def devices(self) -> list[Any] | None:
        """None if their compiler is not installed."""
        with without_devices():
            return devices_of(Topology.named(self.topology))

    @functools.cached_property
    def sizes(self) -> Sizes:
        chip = Topology.named(self.topology).chip
        chip = chip._replace(bytes=self.device_bytes or chip.bytes)
        mesh = layout.make_mesh(self.mesh, self.devices or jax.devices())
        setup = Layout(dict(self.mesh), 2, self.sample_batch)
        return dataclasses.replace(setup.sizes(chip), mesh=mesh)

    @property
    def slots(self) -> int:
        """On each device, before any pool."""
        return (self.sample_batch or self.prompts) * self.group // self.sizes.data_shards

    @property
    def row(self) -> int:
        return self.step.row_length(self.sizes, 1)

    @functools.cached_property
    def traced(self) -> dict[str, Any]:
        return self.trace(self.sizes)

    def trace(self, *how: Any) -> dict[str, Any]:
        """Takes the arguments of `Step.traced`."""
        choice.first_that_works.cache_clear()
        with mock.patch.object(catalogue, "HAS_TRITON", catalogue.HAS_TRITON and self.triton):
            return dict(self.step.traced(*how))

    def compile(self, name: str, deterministic: bool = False) -> Module:
        """With the options that a run gives the compiler."""
        assert self.devices, 'The compiler is missing: pip install "jax[cuda13]<0.12"'
        traced, on_gpus = self.traced[name], self.devices[0].platform == "gpu"
        options = graphs.options(traced, self.devices[0]) | (
            _DETERMINISTIC if deterministic else {}
        )
        with without_devices(), tempfile.TemporaryDirectory() as dump:
            text = traced.lower().compile(options | {"xla_dump_to": dump}).as_text()
            return Module(text, thunks.read(Path(dump)) if on_gpus else None)
