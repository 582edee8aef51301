"""The device mesh, and the one place that says how arrays are sharded over it.

The mesh has four axes. `data`, `fsdp` and `expert` all split the prompts. `fsdp` also splits the
weights, `expert` a model's experts, and `tensor` each layer's heads and features. The functions
that constrain an array's layout do nothing on a single device, so the model can always call them.

A sweep's mesh has the axis `lanes` before these. It cuts the devices into parts, each of which has
the four axes and trains some of the lanes. The model never sees that axis, since `vmap` adds it.
"""

import math
import numbers
import re
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, TypeAlias, TypeVar

import jax
import numpy as np
from jax.experimental import mesh_utils
from jax.sharding import AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as Spec

from jaxrl_llm.errors import require
from jaxrl_llm.models.config import Config, delta_of

T = TypeVar("T")
Bounds: TypeAlias = tuple[tuple[int | None, int | None], ...]  # a shard's, in each dimension
AXES = ("data", "fsdp", "expert", "tensor")
LANES = "lanes"
BATCH = AXES[:3]  # the prompts are spread over all of these
ROWS, HEADS = Spec(BATCH), Spec(BATCH, None, "tensor")  # [rows, ...] and [rows, N, heads, ...]
_REPLICA = "replica"  # the name of `on_each_replica`'s vmap
# The mesh axis that splits each of a weight's last dimensions, by the end of the weight's path. The
# optimiser's state and the critic have the same paths, and so get the same layout.
_WEIGHTS = {
    "embedding": ("tensor", "fsdp"),
    "head": ("tensor", "fsdp"),
    "qkv/weight": ("tensor", None, None, "fsdp"),
    "qkv/bias": ("tensor", None, None),
    "delta_qkv/weight": ("tensor", None, "fsdp"),
    "delta_gate/weight": ("tensor", None, None, "fsdp"),
    "delta_rates/weight": ("tensor", None, None, "fsdp"),
    "convolution": ("tensor", None, None),
    "out/weight": ("fsdp", "tensor"),
    "gate_up/weight": (None, "tensor", "fsdp"),
    "down/weight": ("fsdp", "tensor"),
    "experts/gate_up": ("expert", None, "tensor", "fsdp"),
    "experts/down": ("expert", "fsdp", "tensor"),
}
# The same for the state of a user's optimiser, whose keys are the checkpoint's names. It has a
# matrix for each expert, so the expert axis splits their features. The first match counts.
_TENSORS = {
    r".*\.experts\.\d+\.down_proj\.weight": ("fsdp", ("expert", "tensor")),
    r".*\.experts\.\d+\.\w+\.weight": (("expert", "tensor"), "fsdp"),
    r".*\.(o|out|down)_proj\.weight": ("fsdp", "tensor"),
    r"(.*\.(\w+_proj\w*|embed_tokens)|lm_head)\.weight": ("tensor", "fsdp"),
}


def hosts_of(devices: Sequence[Any]) -> int:
    return len({device.process_index for device in devices})


def slices_of(devices: Sequence[Any]) -> int:
    """The number of TPU slices. Slices are joined only by the data centre's slower network."""
    return len({getattr(x, "slice_index", 0) if x.platform == "tpu" else 0 for x in devices})


def check_mesh(
    sizes: Mapping[str, int], devices: int, hosts: int, seen_by: str = "JAX sees"
) -> None:
    """Refuse a mesh with a wrong axis or size. On several hosts it must use all the devices."""
    for name, size in sizes.items():
        require(name in AXES, f"The mesh's axes are {', '.join(AXES)}, not {name}.")
        whole = isinstance(size, numbers.Integral) and int(size) >= 1
        require(whole, f"The mesh's {name} must be a whole number from 1, not {size!r}.")
    count, spare = math.prod(sizes.values()), hosts == 1
    require(
        devices % count == 0 and (spare or count == devices),
        f"The mesh {written(sizes)} has {count} devices and {seen_by} {devices}. Choose sizes "
        f"whose product {'divides' if spare else 'is'} {devices}.",
    )


def make_mesh(
    sizes: Mapping[str, int], devices: Sequence[Any] | None = None, may_leave_any: bool = False
) -> Mesh:
    """A mesh with all of `AXES`, on the first of `devices`.

    The mesh's size must divide the number of devices. With `may_leave_any` and a single host, any
    smaller size will do, and the remaining devices are free for other work.
    """
    devices = devices or jax.devices()
    if may_leave_any and hosts_of(devices) == 1:
        counts = (x for x in sizes.values() if isinstance(x, numbers.Integral) and int(x) > 0)
        devices = devices[: math.prod(map(int, counts))]
    check_mesh(sizes, len(devices), hosts_of(devices))
    shape = tuple(sizes.get(name, 1) for name in AXES)
    devices = devices[: math.prod(shape)]
    if (slices := slices_of(devices)) == 1:
        grid = mesh_utils.create_device_mesh(shape, devices, allow_split_physical_axes=True)
    else:  # the data axis communicates least, so it spans the slices, and then fsdp if need be
        data = math.gcd(shape[0], slices)
        across = data, slices // data, 1, 1
        require(
            shape[1] % across[1] == 0,
            f"The mesh {written(sizes)} does not divide over {slices} slices. Make data, or data "
            f"times fsdp, a multiple of {slices}.",
        )
        within = [size // parts for size, parts in zip(shape, across, strict=True)]
        grid = mesh_utils.create_hybrid_device_mesh(
            within, across, devices, allow_split_physical_axes=True
        )
    return Mesh(grid, AXES, axis_types=(AxisType.Auto,) * len(AXES))


def in_parts(sizes: Mapping[str, int], devices: Sequence[Any]) -> Mesh:
    """A sweep's mesh: `devices` cut into parts with these axis sizes, along the axis `lanes`."""
    check_mesh(sizes, len(devices), hosts=1)
    parts = len(devices) // math.prod(sizes.values())
    grid = make_mesh(without_parts({**sizes, LANES: parts}), devices).devices
    names = LANES, *AXES
    return Mesh(grid.reshape(parts, -1, *grid.shape[1:]), names, (AxisType.Auto,) * len(names))


def without_parts(sizes: Mapping[str, int]) -> dict[str, int]:
    """The sizes of a mesh on which weights that all lanes share lie as they do on a sweep's."""
    return of_one_lane(sizes) | {"data": sizes.get(LANES, 1) * sizes.get("data", 1)}


def of_one_lane(sizes: Mapping[str, int]) -> dict[str, int]:
    return {axis: sizes.get(axis, 1) for axis in AXES}


def mesh_of(tree: Any) -> Mapping[str, int] | None:
    """The axis sizes of the mesh that the arrays of `tree` were loaded onto, if any."""
    arrays = (x for x in jax.tree.leaves(tree) if not isinstance(x, jax.core.Tracer))
    meshes = (getattr(getattr(x, "sharding", None), "mesh", None) for x in arrays)
    return next((x.shape for x in meshes if x and x.axis_names == AXES and x.size > 1), None)


def written(sizes: Mapping[str, int]) -> str:
    """Axis sizes as `--mesh` takes them."""
    return ",".join(f"{name}={size}" for name, size in sizes.items() if size > 1) or "data=1"


def check(c: Config, sizes: Mapping[str, int]) -> None:
    """Refuse a mesh that does not divide the model."""
    require(
        c.experts or sizes.get("expert", 1) == 1,
        "The mesh has an expert axis and the model has no experts. Use fsdp in its place.",
    )
    delta = delta_of(c)
    for axis, count, what in (
        ("tensor", c.kv_heads, "key-value heads"),
        ("tensor", delta.key_heads if delta else 0, "key heads in delta layers"),
        ("tensor", c.mlp_width, "MLP features"),
        ("tensor", c.shared_expert_width, "features of the shared expert"),
        ("fsdp", c.width, "hidden features"),
        ("expert", c.experts, "experts"),
    ):
        require(
            count % sizes.get(axis, 1) == 0,
            f"The model's {count} {what} do not divide over {axis}={sizes.get(axis)}. "
            f"Choose a size for {axis} that divides {count}.",
        )


def _spec(path: Any, x: Any, sizes: Mapping[str, int]) -> Spec:
    """The sharding of the array `x`, going by its `path` in a state or in the sampler's progress.

    A dimension that its mesh axis does not divide is left whole.
    """
    if any(getattr(step, "name", "") == "caches" for step in path):
        return HEADS
    if any(getattr(step, "name", "") == "slots" for step in path):
        return ROWS
    if len(path) > 1 and getattr(path[-2], "name", "") == "by_layer":  # part of a `stacks.Split`
        path = path[:-2]
    keys = [str(getattr(step, "key", "")) for step in path[-2:]]
    if any(getattr(step, "name", "") == "unstacked" for step in path):
        sizes = {axis: size for axis, size in sizes.items() if axis != "fsdp"}
        keys[-1] = getattr(path[-1], "name", keys[-1])
    last = "".join(keys[-1:])
    by_name = (axes for name, axes in _TENSORS.items() if re.fullmatch(name, last))
    axes: Any = _WEIGHTS.get("/".join(keys)) or _WEIGHTS.get(last) or next(by_name, ())
    shape = getattr(x, "shape", ())
    if not axes or len(shape) < len(axes):
        return Spec()

    def divides(axis: str | tuple[str, ...], size: int) -> bool:
        names = {axis} if isinstance(axis, str) else set(axis)
        return names <= sizes.keys() and size % math.prod(sizes[name] for name in names) == 0

    padded = zip((None,) * (len(shape) - len(axes)) + axes, shape, strict=True)
    return Spec(*(axis if axis and divides(axis, size) else None for axis, size in padded))


def shardings(tree: Any, mesh: Mesh) -> Any:
    """The sharding of each array of `tree`. All but weights, caches and slots are replicated."""
    return jax.tree.map_with_path(lambda at, x: NamedSharding(mesh, _spec(at, x, mesh.shape)), tree)


def lane_shardings(tree: Any, mesh: Mesh) -> Any:
    """As `shardings`, for arrays with a first axis of lanes, which is spread over the parts.

    If each part is one device, `mesh` need not have the other axes.
    """

    def place(path: Any, x: Any) -> NamedSharding:
        if AXES[0] not in mesh.shape:
            return NamedSharding(mesh, Spec(LANES))
        one = jax.ShapeDtypeStruct(np.shape(x)[1:], np.float32)
        return NamedSharding(mesh, Spec(LANES, *_spec(path, one, mesh.shape)))

    return jax.tree.map_with_path(place, tree)


def put(tree: T, places: Any) -> T:
    """Like `jax.device_put`, but also takes an array that each of several hosts has a copy of."""

    def reachable(x: Any) -> Any:
        is_local = jax.process_count() > 1 and getattr(x, "is_fully_addressable", True)
        return np.asarray(x) if is_local else x

    placed: T = jax.device_put(jax.tree.map(reachable, tree), places)
    return placed


def placed_shapes(tree: Any, mesh: Mesh | None) -> Any:
    """The arrays of `tree` as shapes with their shardings. Without a mesh, on one device."""
    alone = jax.sharding.make_single_device_sharding(jax.local_devices()[0])
    places = shardings(tree, mesh) if mesh else jax.tree.map(lambda _: alone, tree)
    return jax.tree.map(
        lambda x, at: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=at), tree, places
    )


def bounds(index: Any) -> Bounds:
    """A shard's index, which is a tuple of slices, in a form that can be a key."""
    return tuple((part.start, part.stop) for part in index)


def _in_replica() -> bool:
    try:
        jax.lax.axis_size(_REPLICA)
    except NameError:
        return False
    return True


def sizes() -> dict[str, int]:
    """The axis sizes of the mesh that is being traced for. It is empty on a single device."""
    mesh = jax.sharding.get_abstract_mesh()
    own = of_one_lane(mesh.shape)
    if mesh.axis_names[-len(AXES) :] != AXES or math.prod(own.values()) == 1:
        return {}
    return own | {"data": 1} if _in_replica() else own


def on_each_replica(function: Callable[..., Any]) -> Callable[..., Any]:
    """Map `function` over the mesh's data axis, which splits the first axis of its arguments.

    Inside `function` the mesh seems to have no data axis, so nothing is sent along that axis, not
    even a gradient. The caller adds up the replicas' results when it is ready.
    """
    return jax.vmap(function, axis_name=_REPLICA, spmd_axis_name="data")


def _here(specs: T) -> T:
    """`specs`, with the data axis removed if this is running inside `on_each_replica`."""
    if not _in_replica():
        return specs
    own: T = jax.tree.map(lambda spec: Spec(*(BATCH[1:] if x == BATCH else x for x in spec)), specs)
    return own


def batch_shards(mesh: Mapping[str, int]) -> int:
    """The number of parts that a mesh with these axis sizes cuts the prompts into."""
    return math.prod(mesh.get(axis, 1) for axis in BATCH)


def by_prompt(tree: T, *others: str | None) -> T:
    """Shard each array's first axis as the prompts are, and its next axes over `others`."""
    return jax.lax.with_sharding_constraint(tree, _here(Spec(BATCH, *others))) if sizes() else tree


def everywhere(tree: T) -> T:
    """Give every device the whole of each array."""
    return jax.lax.with_sharding_constraint(tree, Spec()) if sizes() else tree


def added_up(parts: jax.Array) -> jax.Array:
    """The sum over the first axis. `parts.sum(0)` would send bfloat16 parts as float32."""
    return parts[0] if len(parts) == 1 else jax.lax.reduce_sum(parts, (0,))


def as_weights(tree: T, gathered: bool = False) -> T:
    """Shard `tree` like the weights with the same paths. `gathered` leaves it whole along fsdp."""
    used = {axis: size for axis, size in sizes().items() if not (gathered and axis == "fsdp")}
    if not used:
        return tree
    if gathered:  # pin the sharded layout first, or XLA may gather the weights before casting them
        tree = as_weights(tree)
    specs = jax.tree.map_with_path(lambda at, x: _spec(at, x, used), tree)
    placed: T = jax.lax.with_sharding_constraint(tree, specs)
    return placed


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def for_product(module: str, weight: jax.Array) -> jax.Array:
    """Gather a projection's weight along fsdp. The layout of its gradient is left to the compiler.

    Without this, on a mesh with data, fsdp and tensor axes, XLA can give a short prompt the results
    of another prompt.
    """
    return as_weights({module: {"weight": weight}}, gathered=True)[module]["weight"]


@for_product.defjvp
def _(module: str, primals: tuple[jax.Array], tangents: tuple[jax.Array]) -> tuple[Any, Any]:
    return for_product(module, *primals), tangents[0]


def on_each_device(function: Callable[..., Any], inputs: Any, output: Any) -> Callable[..., Any]:
    """Run `function` on each device's own shard of its arguments, with `jax.shard_map`.

    `inputs` and `output` are the partition specs. On a single device this is `function` itself.
    """
    if not sizes():
        return function
    return jax.shard_map(function, in_specs=_here(inputs), out_specs=_here(output), check_vma=False)


def on_each_row(function: Callable[..., Any], inputs: Any, output: Any) -> Callable[..., Any]:
    """Map `function`, which takes one row, over arguments whose first axis is of sharded rows.

    Each device runs its own rows, so a loop inside takes only as many turns as those rows need.
    """

    def on_rows(*args: Any) -> Any:
        if len(jax.tree.leaves(args)[0]) > 1:
            return jax.vmap(function)(*args)
        # On a CPU, an axis of size 1 makes some sums several times slower.
        result = function(*jax.tree.map(lambda x: x[0], args))
        return jax.tree.map(lambda x: x[None], result)

    return on_each_device(on_rows, inputs, output)
