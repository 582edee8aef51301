"""Read Hugging Face safetensors into the decoder's parameters, straight onto a mesh."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import jax
import numpy as np
from flax.traverse_util import flatten_dict, unflatten_dict
from safetensors import SafetensorError, safe_open

from jaxrl_llm.errors import InputError, require
from jaxrl_llm.models import tensors
from jaxrl_llm.models.config import Config
from jaxrl_llm.models.hub import read_json


def _open(folder: Path) -> dict[str, Any]:
    """Map each tensor's name to the open file that holds it."""
    index = folder / "model.safetensors.index.json"
    sharded = read_json(index)["weight_map"].values() if index.exists() else []
    files: dict[str, Any] = {}
    for path in (folder / name for name in sorted(set(sharded)) or ["model.safetensors"]):
        require(
            path.is_file(),
            f"{folder} has no {path.name}. Weights must be safetensors, as save_pretrained writes.",
        )
        try:
            file = safe_open(path, framework="numpy")
        except SafetensorError as error:
            raise InputError(f"{path} is damaged ({error}). Download it again.") from None
        files |= dict.fromkeys(file.keys(), file)
    return files


def _placed(target: Any, layers: Iterable[np.ndarray], stacked: bool) -> jax.Array:
    """An array like `target`. The host holds one layer of it, and its own devices' shards."""
    places = set(
        map(_bounds, target.sharding.addressable_devices_indices_map(target.shape).values())
    )
    size = target.sharding.shard_shape(target.shape)
    shards = {place: np.empty(size, np.float32) for place in places}
    for i, layer in enumerate(layers):
        for place, shard in shards.items():
            index = tuple(slice(*ends) for ends in place[stacked:])
            shard[i if stacked else ...] = layer.reshape(target.shape[stacked:])[index]
    return jax.make_array_from_callback(
        target.shape, target.sharding, lambda at: shards[_bounds(at)]
    )


def _bounds(index: Any) -> tuple[tuple[int | None, int | None], ...]:
    return tuple((part.start, part.stop) for part in index)


def load(folder: Path, config: Config, target: dict[str, Any]) -> dict[str, Any]:
    """Parameters with the shapes and shardings of `target`, after checking every tensor's name."""
    files, flat = _open(folder), flatten_dict(target, sep="/")
    packed = any(name.endswith("experts.gate_up_proj") for name in files)
    sources = {path: tensors.sources(config, path, x.shape, packed) for path, x in flat.items()}
    wanted = {k: shape for each in sources.values() for x in each for k, shape in x.tensors.items()}
    mismatch = "config.json and the weights must come from the same model."
    for name, shape in wanted.items():
        require(name in files, f"The weights in {folder} have no tensor {name}. {mismatch}")
        found = tuple(files[name].get_slice(name).get_shape())
        require(found == shape, f"{name} is {found}, not {shape}. {mismatch}")
    unknown = [
        x for x in files if x not in wanted and not x.endswith(("lm_head.weight", "inv_freq"))
    ]
    require(not unknown, f"The weights in {folder} hold unknown tensors {unknown[:3]}. {mismatch}")

    def read(path: str) -> jax.Array:
        layers = (
            x.join([files[name].get_tensor(name) for name in x.tensors]) for x in sources[path]
        )
        return _placed(flat[path], layers, path.startswith("layers/"))

    return dict(unflatten_dict({path: read(path) for path in flat}, sep="/"))
