"""Reach a checkpoint's arrays through TensorStore, which is what orbax keeps them in."""

import functools
import itertools
from typing import Any

import numpy as np
import tensorstore
from orbax.checkpoint._src.serialization import tensorstore_utils

from jaxrl_llm import _s3_access
from jaxrl_llm._paths import AnyPath, BucketPath
from jaxrl_llm.errors import InputError

_READS_AT_ONCE = 4
_TRIAL_RETRIES = {"max_retries": 8, "initial_delay": "0.25s", "max_delay": "8s"}


def _on_s3(spec: Any) -> Any:
    """A spec for the local folder /BUCKET/NAME, turned into one for s3://BUCKET/NAME."""
    if not isinstance(spec, dict):
        return spec
    if spec.get("driver") != "file":
        return {name: _on_s3(value) for name, value in spec.items()}
    bucket, _, path = spec["path"].removeprefix("/").partition("/")
    return {"driver": "s3", "bucket": bucket, "path": path, **_s3_access.settings(bucket)}


@functools.cache
def teach_orbax_s3() -> None:
    """TensorStore speaks S3, but orbax points it only at local folders and gs://."""
    build = tensorstore_utils.build_kvstore_tspec

    def build_with_s3(directory: str, *args: Any, **options: Any) -> Any:
        if not str(directory).startswith("s3://"):
            return build(directory, *args, **options)
        return _on_s3(build(str(directory).removeprefix("s3:/"), *args, **options))

    tensorstore_utils.build_kvstore_tspec = build_with_s3


def require_usable(trial: BucketPath) -> None:
    """Read and write the object `trial`. TensorStore may fail where fsspec does not."""
    teach_orbax_s3()
    driver = "s3" if trial.scheme == "s3" else "gcs"
    context = tensorstore.Context({f"{driver}_request_retries": _TRIAL_RETRIES})
    spec = tensorstore_utils.build_kvstore_tspec(str(trial.parent), trial.name, use_ocdbt=False)
    try:
        store = tensorstore.KvStore.open(spec, context=context).result()
        store.read("").result()  # a save also asks for objects that are not there yet
        store.write("", b"trial").result()
    except (ValueError, OSError) as error:
        cause = str(error).partition(" [source locations")[0]
        raise InputError(
            f"TensorStore, which writes a checkpoint's arrays, cannot use {trial.parent} "
            f"({cause:.300}). Check your credentials, their rights there and the server's "
            "certificate, or choose a local folder for out."
        ) from None
    trial.unlink()


def opened(item: AnyPath, name: str) -> Any:
    """The array that orbax saved in the folder `item` as `name`, such as "params.embedding"."""
    teach_orbax_s3()
    store = tensorstore_utils.build_kvstore_tspec(str(item), name)
    context = tensorstore_utils.get_ts_context()
    return tensorstore.open(
        {"driver": "zarr", "kvstore": store}, read=True, context=context
    ).result()


def read_rows(array: Any, start: int, stop: int) -> np.ndarray:
    """`array[start:stop]`. It is read a few stored chunks at a time, which bounds the memory."""
    shape = (stop - start, *array.shape[1:])
    part, rows = array[start:stop].translate_to[0], np.empty(shape, array.dtype.numpy_dtype)
    first, *others = array.chunk_layout.read_chunk.shape
    cuts = [
        [slice(max(i, 0), i + first) for i in range(-(start % first), shape[0], first)],
        *(
            [slice(i, i + n) for i in range(0, size, n)]
            for n, size in zip(others, shape[1:], strict=True)
        ),
    ]
    chunks = (
        tuple(slice(*cut.indices(size)) for cut, size in zip(chunk, shape, strict=True))
        for chunk in itertools.product(*cuts)
    )
    while few := list(itertools.islice(chunks, _READS_AT_ONCE)):
        for chunk, read in [(chunk, part[chunk].read()) for chunk in few]:
            rows[chunk] = read.result()
    return rows
