"""Answer any number of prompts in calls of one shape, for `generate`, `chat` and evaluation."""

import contextlib
import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from flax import struct
from jax import Array
from jax.sharding import Mesh

from jaxrl_llm import notes
from jaxrl_llm.errors import require, require_counts, require_seed
from jaxrl_llm.models import layout
from jaxrl_llm.policies import running
from jaxrl_llm.policies.base import Policy
from jaxrl_llm.policies.prompts import padded
from jaxrl_llm.rollout import Prompts, Rollout
from jaxrl_llm.sampling.compiler import Compiler
from jaxrl_llm.sampling.engine import Draw, Engine
from jaxrl_llm.sampling.generate import Sampler

_REFILLS = 4  # responses in a call for each slot. More would keep slots fuller, and save less often


class Request(NamedTuple):
    """One call of the sampler. Calls have one shape, so the last may hold filler."""

    ids: np.ndarray  # [P]: the prompts to answer
    group: int
    greedy: bool
    slots: int
    real_prompts: int
    real_group: int


def requests(
    policy: Policy, size: int, samples: int | None, slots: int, shards: int = 1
) -> list[Request]:
    """Plan the sampler calls that give each of `size` prompts `samples` responses.

    If `samples` is None, each prompt gets one greedy response. At most `slots` responses are
    generated at once, except that each of the `shards` of the batch always has at least one.
    """
    count = 1 if samples is None else samples
    if running.has_slots(policy):
        group, most = count, _REFILLS * slots // count
    else:  # all of a call's responses are made at once, so a large group is cut into equal parts
        group = math.ceil(count / math.ceil(count / slots))
        most = slots // group
    calls = math.ceil(size / max(shards, most // shards * shards))
    prompts = shards * math.ceil(size / calls / shards)
    found = []
    for start, done in itertools.product(range(0, size, prompts), range(0, count, group)):
        ids = np.minimum(start + np.arange(prompts), size - 1)
        real = min(prompts, size - start), min(group, count - done)
        found.append(Request(ids, group, samples is None, slots, *real))
    return found


def _as_given(policy: Policy, key_data: Array) -> tuple[Policy, Array]:
    return policy, jax.random.wrap_key_data(key_data)


class Keyed(struct.PyTreeNode):
    """Where requests get their weights and key: `find(setup, *arrays)` gives a policy and a key."""

    find: Callable[..., tuple[Any, Array]] = struct.field(pytree_node=False)
    arrays: tuple[Any, ...]

    @classmethod
    def by(cls, key: Array) -> "Keyed":
        """This key, and the policy that `engine_for` was given."""
        return cls(_as_given, (np.asarray(jax.random.key_data(key)),))


class RequestDraw(Draw, kw_only=True):
    """The draw of a `Request`, in the call numbered `call`.

    A language model derives its random draws from the prompts' ids. All its calls can therefore
    share one key, and the way in which the prompts are divided into calls changes no token.
    """

    keyed: Keyed
    call: Any
    greedy: Any  # an array, so that greedy and sampled calls share their programs
    slots: int = struct.field(pytree_node=False)

    @classmethod
    def of(cls, policy: Policy, request: Request, keyed: Keyed, call: Any) -> "RequestDraw":
        return cls(
            group=request.group,
            in_one_call=not running.has_slots(policy),
            keyed=keyed,
            call=np.asarray(call, np.int32),
            greedy=np.full(np.shape(call), request.greedy),
            slots=request.slots,
        )

    def sampler(self, setup: Any, prompts: Prompts) -> Sampler:
        policy, key = self.keyed.find(setup, *self.keyed.arrays)
        return running.sampler(policy, prompts, key, self.group, self.greedy, self.slots)

    def own_sample(self, setup: Any, prompts: Prompts) -> Rollout:
        policy, key = self.keyed.find(setup, *self.keyed.arrays)
        own = jax.random.fold_in(key, self.call)
        rollout: Rollout = policy.sample(layout.by_prompt(prompts), own, self.group, self.greedy)
        return rollout


def mesh_holding(policy: Policy) -> Mesh | None:
    """The mesh that the policy's `params` lie on, unless they are on one device."""
    sharding = getattr(jax.tree.leaves(policy.params)[0], "sharding", None)
    mesh = getattr(sharding, "mesh", None)
    return mesh if mesh and mesh.axis_names == layout.AXES and mesh.size > 1 else None


@functools.lru_cache(maxsize=8)
def _programs_for(*kind_of_policy: Any) -> dict[Any, Any]:
    """The compiled programs of the last few kinds of policy, so a second call compiles nothing."""
    return {}


class PolicyCompiler(Compiler[Policy]):
    """Runs functions `f(policy, *args)` outside a run, on the devices of the policy's `params`.

    Its other arrays are moved there too, since a run may leave trained adapters on a mesh and the
    frozen weights on one device.
    """

    def __init__(self, policy: Policy) -> None:
        if mesh := mesh_holding(policy):
            policy = layout.put(policy, layout.shardings(policy, mesh))
        else:
            first = jax.tree.leaves(policy.params)[0]
            devices = first.devices() if isinstance(first, Array) else jax.local_devices()
            mesh = layout.make_mesh({}, [min(devices, key=lambda x: x.id)])
            policy = jax.device_put(policy, layout.shardings(policy, mesh))
        leaves, structure = jax.tree.flatten(policy)
        precision = jax.config.values["jax_default_matmul_precision"]
        programs = _programs_for(mesh, structure, precision, *(x.dtype for x in leaves))
        super().__init__(policy, programs)
        self._mesh = mesh

    @property
    def mesh(self) -> Mesh:
        return self._mesh

    def tracing(self, setup: Policy) -> contextlib.AbstractContextManager[Any]:
        return running.tracing(setup, self._mesh)


class _AnnouncingCompiler(PolicyCompiler):
    """Says when it compiles a sampler, so that a chat does not seem to hang meanwhile."""

    def compiling(self, name: str) -> contextlib.AbstractContextManager[Any]:
        if not name.startswith("_"):
            notes.say(f"Compiling {name} ...")
        return super().compiling(name)


def engine_for(policy: Policy) -> Engine:
    """An engine that samples from `policy` outside a run."""
    return Engine(PolicyCompiler(policy))


def _least_width(table: Sequence[np.ndarray]) -> int:
    """The least width to pad the prompts to: 64, 128, 256, ... for a single one, and otherwise 1.

    Each width compiles a sampler. A conversation grows at each turn, and compiling takes far longer
    than reading the padding, so it is given few widths.
    """
    return max(64, 1 << (len(table[0]) - 1).bit_length()) if len(table) == 1 else 1


def reply(policy: Policy, prompt: np.ndarray, limit: int, key: Array) -> Rollout:
    """One response to the token ids `prompt`, of which there are at most `limit`."""
    (request,) = requests(policy, size=1, samples=1, slots=1)
    draw = RequestDraw.of(policy, request, Keyed.by(key), 0)
    prompts = padded([prompt], request.ids, limit, _least_width([prompt]))
    name = f"the sampler for up to {prompts.tokens.shape[1]} tokens of conversation"
    return Engine(_AnnouncingCompiler(policy)).sample(name, draw, prompts)[0]


def rollouts(
    policy: Policy,
    table: Sequence[np.ndarray],
    limit: int,
    *,
    samples: int,
    seed: int,
    greedy: bool,
    batch: int,
) -> Iterator[Rollout]:
    """Rollouts on the host that together hold `samples` responses to each prompt of `table`.

    Their `prompts.ids` are places in `table`. Prompts of like length share a call.
    """
    require_counts(samples=samples, batch=batch)
    require_seed(seed)
    require(samples == 1 or not greedy, "A prompt has only one greedy response. Remove samples.")
    engine, keyed = engine_for(policy), Keyed.by(jax.random.key(seed))
    by_length = np.argsort([len(ids) for ids in table], kind="stable")
    plan = requests(policy, len(table), None if greedy else samples, batch, engine.shards)
    for call, request in enumerate(plan):
        prompts = padded(table, by_length[request.ids], limit, _least_width(table))
        draw = RequestDraw.of(policy, request, keyed, call)
        rollout, _ = engine.sample("the sampler", draw, prompts)
        yield _first(rollout, request.real_prompts, request.real_group)


def _first(rollout: Rollout, prompts: int, responses: int) -> Rollout:
    kept = jax.tree.map(lambda x: x[:prompts], rollout.prompts)
    return rollout.map_responses(lambda x: x[:prompts, :responses])._replace(prompts=kept)
