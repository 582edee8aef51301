import contextlib
import gc
import importlib.metadata
import os
import time
import uuid
from pathlib import Path
from unittest import mock

import stores

stores.isolate()  # first, while there is one thread

# Compiling is most of the suite's time, so it is traded for run time, and programs are cached.
_flags = "--xla_backend_optimization_level=0"
_knows_jaxlib = importlib.metadata.version("jaxlib").startswith("0.10.")  # whose internals change
if _knows_jaxlib:
    _flags += " --xla_cpu_use_fusion_emitters=false --xla_llvm_disable_expensive_passes=true"
    _flags += " --xla_cpu_parallel_codegen_split_count=1"  # the other core has its own tests
_cache = str(Path(__file__).parents[1] / ".compiled_cache")
os.environ.update(
    JAX_PLATFORMS=os.environ.get("JAX_PLATFORMS", "cpu"),
    XLA_FLAGS=os.environ.get("XLA_FLAGS", _flags),
    JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS="0.2",
    JAX_TRACEBACK_IN_LOCATIONS_LIMIT="0",
    JAX_NUM_CPU_DEVICES="8",
    JAX_COMPILATION_CACHE_DIR=os.environ.get("JAX_COMPILATION_CACHE_DIR", _cache),
    JAX_DEFAULT_MATMUL_PRECISION="highest",
    OMP_NUM_THREADS="1",  # torch's idle threads would spin on the other worker's core
    HF_HUB_OFFLINE="1",
    JAXRL_LLM_OUTAGE_MINUTES="0.5",
    TPU_SKIP_MDS_QUERY="1",
)

import jax  # noqa: E402
import psutil  # noqa: E402
import pytest  # noqa: E402
import sharing  # noqa: E402
import tiny  # noqa: E402
import written  # noqa: E402
from hypothesis import settings  # noqa: E402

collect_ignore = ["accelerators"]  # `make accelerators` runs those, in an environment of their own
gc.set_threshold(2_000_000, 1000, 1000)  # tracing makes many objects that live long
if _knows_jaxlib:  # it would record a traceback for each operation that it traces
    importlib.import_module("jaxlib._jax").set_tracebacks_enabled(False)
settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40)
settings.load_profile("seeded")
sharing.install()
_cleared_at = 0  # the process's size in bytes
_counted_at = 0.0  # the process's CPU time in seconds


def _forget_programs():
    sharing.clear()
    jax.clear_caches()
    gc.unfreeze()
    gc.collect()


@pytest.fixture(scope="module", autouse=True)
def _bounded_memory():
    """JAX keeps every program that it has compiled, which comes to 9 GB for half of the suite.

    Clearing them makes later tests trace again, and the process keeps the memory for reuse. So
    they are cleared only when the process has grown since the last time.
    """
    global _cleared_at
    yield
    if (size := psutil.Process().memory_info().rss) > max(6 * 2**30, _cleared_at + 2**28):
        _cleared_at = size
        _forget_programs()


@pytest.fixture(autouse=True)
def _tidied():
    """Collect the garbage every few seconds, and spare later collections what is left.

    Linux allows a process 65,530 memory mappings by default, and each program takes many. Counting
    them takes longer than most tests do.
    """
    global _counted_at
    yield
    if time.process_time() < _counted_at + 5:
        return
    if Path("/proc/self/maps").read_bytes().count(b"\n") > 45_000:
        _forget_programs()
    gc.collect()
    gc.freeze()
    _counted_at = time.process_time()


@pytest.fixture
def on_host():
    """Like `monkeypatch.setattr`, for code that is never traced. Programs are still shared."""
    with contextlib.ExitStack() as stack:
        yield lambda *what: stack.enter_context(mock.patch.object(*what))


@pytest.fixture
def save(tmp_path, monkeypatch):
    """Write rows, text or bytes to a file, and keep the cache of `datasets` beside it."""
    import datasets
    import pyarrow.parquet

    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")

    def write(content, name="data.jsonl"):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        if name.endswith(".parquet") and isinstance(content, list):
            pyarrow.parquet.write_table(pyarrow.Table.from_pylist(content), path)
        else:
            content = written.lines(content) if isinstance(content, list) else content
            path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return path

    return write


@pytest.fixture(scope="session")
def model_folder(tmp_path_factory):
    """A random two-layer Qwen2 with a tokenizer and a chat template."""
    folder = tmp_path_factory.mktemp("model")
    tiny.save_model(folder, "qwen2", initializer_range=0.02)
    tiny.save_tokenizer(folder)
    return folder


@pytest.fixture(scope="session")
def _servers():
    if not stores.is_isolated():
        pytest.skip("needs network namespaces")
    with stores.serving(faults := stores.Faults()):
        yield faults


@pytest.fixture
def faults(_servers, tmp_path):
    """Serves s3://bucket and gs://bucket. A test may set the `share` of requests that fail."""
    with mock.patch("huggingface_hub.utils._cache_assets.HF_ASSETS_CACHE", tmp_path / "downloads"):
        yield _servers
    _servers.share = 0


@pytest.fixture(params=["s3", "gs"])
def bucket(request, faults):
    """The URL of an empty prefix."""
    return f"{request.param}://{stores.BUCKET}/{uuid.uuid4().hex}"
