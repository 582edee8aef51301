"""Write weights as a folder that transformers or PEFT loads, one shard at a time.

A bucket cannot rename a folder, so the files are written straight to their final places. The config
is written last. Nothing loads without it, so an unfinished export cannot be mistaken for a finished
one.
"""

import contextlib
import itertools
import json
import math
import shutil
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from flax.traverse_util import flatten_dict
from huggingface_hub import split_state_dict_into_shards_factory
from safetensors import SafetensorError
from safetensors.numpy import save_file

from jaxrl_llm import hosts
from jaxrl_llm.errors import InputError, require
from jaxrl_llm.models import families, frozen, lora, stacks
from jaxrl_llm.models.config import Config
from jaxrl_llm.models.huggingface import hub, peft, tensors
from jaxrl_llm.models.huggingface.weights import Reader
from jaxrl_llm.storage.formats import run_folder
from jaxrl_llm.storage.lease import is_lease_file
from jaxrl_llm.storage.outputs import Output, held
from jaxrl_llm.storage.paths import Place, at
from jaxrl_llm.text import tokenizer_files
from jaxrl_llm.text.tokenizer import Tokenizer

Sources: TypeAlias = dict[str, list[tensors.Source]]
"""For each parameter's path, the checkpoint's tensors that it holds in each layer."""
SHARD_BYTES = 10**9
_UNFINISHED = ".unfinished-export"
_CONFIGS = ("config.json", peft.CONFIG)
_WEIGHTS = ("model*.safetensors", "model.safetensors.index.json", peft.WEIGHTS)
_METADATA = {"format": "pt"}
_GENERATION = (
    *("bos_token_id", "pad_token_id", "max_length", "max_new_tokens", "transformers_version"),
    *("do_sample", "temperature", "top_k", "top_p", "min_p", "use_cache", "cache_implementation"),
)


class Adapters(NamedTuple):
    """A policy's LoRA adapters, with what an export must say about them."""

    params: dict[str, Any]
    alpha: float
    base: str  # the name of the model beneath them

    def by_module(self, config: Config) -> dict[str, tuple[np.ndarray, np.ndarray]]:
        """Each adapted module's Hugging Face name, with its A and B."""
        found = {}
        for name, projection in lora.projections(config).items():
            a, b = (hosts.whole(self.params[name][part]) for part in "ab")
            for i, layer in enumerate(projection.layers):
                found[f"model.layers.{layer}.{projection.module}"] = a[i], b[i]
        return found


def _is_in_host_memory(x: Any) -> bool:
    """Whether NumPy can read the array in float32 where it lies."""
    is_plain = isinstance(x, jax.Array) and x.dtype == jnp.float32 and x.is_fully_addressable
    return is_plain and [device.platform for device in x.devices()] == ["cpu"]


def from_devices(params: Any) -> Reader:
    """A reader of parameters that are on devices. With several hosts, all of them must call it."""
    flat = flatten_dict(params, sep="/")

    def read(path: str) -> Iterator[np.ndarray]:
        x = flat[path]
        if _is_in_host_memory(x):
            x = frozen.on_host(x)  # whose layers are then views, and not copies
        for part in (x[i] for i in range(x.shape[0])) if stacks.is_stacked(path) else [x]:
            hosts.meet()  # wait for the first host, which may still be writing or may have failed
            yield frozen.on_host(part)

    return read


def _write_json(path: Path, content: Any) -> None:
    path.write_text(json.dumps(content, indent=2) + "\n", encoding="utf-8")


def _save(arrays: dict[str, np.ndarray], path: Path) -> None:
    """Write a file of tensors that whoever may read any other new file here may read."""
    path.touch()
    mode = path.stat().st_mode
    save_file(arrays, path, _METADATA)  # which replaces it with a file for its owner alone
    with contextlib.suppress(OSError):  # a mounted bucket has no modes to change
        path.chmod(mode)


def _source_config(source: Path) -> dict[str, Any]:
    return hub.read_json(peft.base_folder(source) / "config.json")


def leaves_out_vision(source: Path) -> bool:
    """Whether the model in `source` also reads images, which its export will not."""
    settings = _source_config(source)
    return families.of(settings).multimodal_of(settings) is not None


def _config(source: Path, config: Config, dtype: str) -> dict[str, Any]:
    """The language model's config. Where transformers 4 and 5 use different keys, it has both."""
    content = families.for_export(_source_config(source))
    content.pop("transformers_weights", None)
    if config.experts:
        content["num_experts"] = config.experts
    return content | {"dtype": dtype, "torch_dtype": dtype, "tie_word_embeddings": config.tied}


def _write_generation_config(folder: Path, source: Path, stop_ids: Sequence[int]) -> None:
    """The source's generation settings, with every token that ends a response here.

    Penalties and banned tokens are left out: training used none, and they change even a greedy
    response. So are stop strings, with which `generate` fails unless it is given a tokenizer.
    """
    base = peft.base_folder(source)
    if (base / "generation_config.json").is_file():
        content = hub.read_json(base / "generation_config.json")
        content = {name: x for name, x in content.items() if name in _GENERATION}
    else:
        config = families.text_config(_source_config(source))
        content = {name: config.get(name) for name in ("bos_token_id", "pad_token_id")}
    content["eos_token_id"] = list(stop_ids) or None
    _write_json(folder / "generation_config.json", content)


def _tensors(
    config: Config, sources: Sources, read: Reader, adapters: Adapters | None
) -> Iterator[tuple[str, np.ndarray]]:
    """The model's tensors by their Hugging Face names, with any adapters merged into them."""
    pairs = adapters.by_module(config) if adapters else {}
    scale = adapters.alpha / lora.rank_of(adapters.params) if adapters else 0
    for path, by_layer in sources.items():
        for source, joined in zip(by_layer, read(path), strict=True):
            for name, x in source.split(joined).items():
                if (module := name.removesuffix(".weight")) in pairs:
                    a, b = pairs[module]
                    x = x + scale * b @ a
                yield name, x


def _write_weights(
    output: Output, sources: Sources, named: Iterator[tuple[str, np.ndarray]], dtype: str
) -> None:
    """Write the `named` tensors in shards, each as soon as it is full, to save memory."""
    kind, sizes = jnp.dtype(dtype), dict[str, int]()
    for source in itertools.chain.from_iterable(sources.values()):
        sizes |= {name: math.prod(shape) * kind.itemsize for name, shape in source.tensors.items()}
    shards = split_state_dict_into_shards_factory(
        sizes,
        get_storage_size=int,
        filename_pattern="model{suffix}.safetensors",
        max_shard_size=SHARD_BYTES,
    )
    filling: dict[str, dict[str, np.ndarray]] = {file: {} for file in shards.filename_to_tensors}
    for name, x in named:
        file = shards.tensor_to_filename[name]
        filling[file][name] = np.ascontiguousarray(x, kind)
        if len(filling[file]) == len(shards.filename_to_tensors[file]):
            _save(filling.pop(file), output.local / file)
            output.hand_over(file)
    if shards.is_sharded:
        index = {"metadata": shards.metadata, "weight_map": shards.tensor_to_filename}
        _write_json(output.local / "model.safetensors.index.json", index)


def _layer_prefixes(source: Path) -> set[str]:
    """What the layers' names start with, in each class that the base may be loaded as.

    TRL and vLLM load the whole of a model that reads images, and `AutoModelForCausalLM` may load
    its language model alone. Each skips an adapter's tensors unless they have its own names.
    """
    settings = _source_config(source)
    multimodal = families.of(settings).multimodal_of(settings)
    return {"model.language_model.", multimodal.causal_lm_prefix} if multimodal else {"model."}


def _adapter_config(config: Config, adapters: Adapters, prefixes: set[str]) -> dict[str, Any]:
    names = sorted({x.module.rpartition(".")[2] for x in lora.projections(config).values()})
    # A vision tower has modules of the same names.
    pattern = rf"model\.(language_model\.)?layers\..*\.({'|'.join(names)})"
    return {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": adapters.base,
        "r": lora.rank_of(adapters.params),
        "lora_alpha": adapters.alpha,
        "target_modules": names if prefixes == {"model."} else pattern,
    }


def _adapter_tensors(
    config: Config, adapters: Adapters, prefixes: set[str]
) -> Iterator[tuple[str, np.ndarray]]:
    for module, pair in adapters.by_module(config).items():
        for prefix, (name, x) in itertools.product(prefixes, zip("AB", pair, strict=True)):
            yield f"base_model.model.{prefix}{module.removeprefix('model.')}.lora_{name}.weight", x


def check_target(out: Place) -> None:
    """Refuse `out` unless it is new, is empty or holds an export that did not finish."""
    folder = at(out)
    names = [x.name for x in folder.iterdir()] if folder.is_dir() else []
    require(
        not folder.is_file() and (_UNFINISHED in names or all(map(is_lease_file, names))),
        f"{folder} exists and is not an empty folder. Choose a new one to export to.",
    )


def _clear(output: Output) -> None:
    """Remove the files of an export that did not finish, and no others."""
    output.require_held()
    for pattern in (*_CONFIGS, *_WEIGHTS, *tokenizer_files.PATTERNS, "generation_config.json"):
        for file in [*output.path.glob(pattern)]:
            file.unlink()


@contextlib.contextmanager
def _target(out: Place) -> Iterator[Output]:
    """Lock `out`, and mark it as unfinished meanwhile, so that a killed export can be replaced."""
    check_target(out)
    with held(out, "export") as output:
        check_target(out)
        mark = output.path / _UNFINISHED
        try:
            mark.write_bytes(b"")
            _clear(output)
            yield output
        except BaseException:
            with contextlib.suppress(OSError, InputError):
                _clear(output)
                mark.unlink()
            raise
        mark.unlink()


def write(
    out: Place,
    tokenizer: Tokenizer,
    config: Config,
    read: Reader,
    adapters: Adapters | None,
    adapters_alone: bool,
    dtype: str,
    stop_ids: Sequence[int],
) -> None:
    """Write the model, with any `adapters` merged into it, or the adapters alone."""
    source = tokenizer.folder
    if adapters and adapters_alone:
        is_run = (run_folder(adapters.base) / "checkpoints").is_dir()
        require(
            not (is_run or peft.has_adapter(adapters.base)),
            f"These adapters belong on top of the {'run' if is_run else 'adapter'} "
            f"{adapters.base}, which PEFT cannot load as a base. Export the merged model.",
        )
        prefixes = _layer_prefixes(source)
        named = _adapter_tensors(config, adapters, prefixes)
        last = peft.CONFIG, _adapter_config(config, adapters, prefixes)
    else:
        shapes = flatten_dict(tensors.shapes(config), sep="/")
        sources = {path: tensors.sources(config, path, x.shape) for path, x in shapes.items()}
        named = _tensors(config, sources, read, adapters)
        last = "config.json", _config(source, config, dtype)
    with hosts.together(), _writing(out), contextlib.ExitStack() as stack:
        output = stack.enter_context(_target(out)) if hosts.is_first() else None
        hosts.meet()
        if output is None:
            for _ in named:  # this host writes nothing, but must send its shards to the first
                pass
            return
        for file in tokenizer_files.files_in(source):
            copy = output.local / file.relative_to(source)
            copy.parent.mkdir(exist_ok=True)
            shutil.copyfile(file, copy)
        tokenizer.relabel(output.local)
        _write_generation_config(output.local, source, stop_ids)
        if adapters_alone:
            arrays = {name: np.ascontiguousarray(x, jnp.dtype(dtype)) for name, x in named}
            _save(arrays, output.local / peft.WEIGHTS)
        else:
            _write_weights(output, sources, named, dtype)
        output.upload()
        _write_json(output.local / last[0], last[1])
        output.upload()


@contextlib.contextmanager
def _writing(out: Place) -> Iterator[None]:
    try:
        yield
    except (OSError, SafetensorError) as error:
        raise InputError(
            f"Cannot write {out}: {error}. Check the path and the free space."
        ) from None
