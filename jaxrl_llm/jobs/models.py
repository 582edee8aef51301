"""A job's policy and teacher, which the command loads only once the mesh is known."""

import dataclasses
from collections.abc import Mapping
from typing import Any, Protocol

import jax

from jaxrl_llm.models import layout
from jaxrl_llm.planning.programs import can_plan
from jaxrl_llm.policies import LanguageModel, Policy, loading


class Models(Protocol):
    """What `prepare` asks of them."""

    @property
    def has_teacher(self) -> bool: ...

    @property
    def mesh(self) -> Mapping[str, int] | None:
        """The mesh that the user has loaded the policy onto, if any."""

    @property
    def held_bytes(self) -> float:
        """What they already take of the fullest device, and keep beside the job's own copies."""

    def shapes(self) -> tuple[LanguageModel, LanguageModel | None] | None:
        """Both with shapes in place of weights, or None unless they are language models."""

    def load(self, mesh: Mapping[str, int] | None) -> tuple[Policy, Policy | None]:
        """Both with their weights. All hosts must call this together."""


@dataclasses.dataclass(frozen=True)
class LoadedModels:
    """The models as Python is given them."""

    policy: Policy
    teacher: Policy | None = None

    @property
    def has_teacher(self) -> bool:
        return self.teacher is not None

    @property
    def mesh(self) -> Mapping[str, int] | None:
        return None if loading.was_spread(self.policy) else layout.mesh_of(self.policy)

    @property
    def held_bytes(self) -> float:
        if jax.device_count() == 1:  # where the job uses these very arrays
            return 0
        leaves = jax.tree.leaves((self.policy, self.teacher))
        arrays = {id(x): x for x in leaves if isinstance(x, jax.Array)}.values()
        return sum(x.addressable_data(0).nbytes for x in arrays)

    def shapes(self) -> tuple[LanguageModel, LanguageModel | None] | None:
        has_text = isinstance(self.policy, LanguageModel) and self.policy.tokenizer
        if not (has_text and can_plan(self.policy, self.teacher)):
            return None
        found: Any = jax.eval_shape(lambda *models: models, self.policy, self.teacher)
        return found[0], found[1]

    def load(self, mesh: Mapping[str, int] | None) -> tuple[Policy, Policy | None]:
        return self.policy, self.teacher
