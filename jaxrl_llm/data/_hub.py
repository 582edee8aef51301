"""Ask the Hugging Face Hub about a data set, and get by when it is busy or out of reach."""

import contextlib
import hashlib
import json
import os
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TypeVar

T = TypeVar("T")
_WAITS = (1, 2, 4, 8, 16)  # seconds
_LONGEST_WAIT = 300  # the Hub counts requests over five minutes


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__ or error.__context__


def _busy_response(error: BaseException) -> Any:
    """The response behind `error`, if it is a 429 or a 5xx."""
    for cause in _causes(error):
        response = getattr(cause, "response", None)
        status = getattr(response, "status_code", 0)
        if status == 429 or status >= 500:
            return response
    return None


def _is_unreachable(error: BaseException) -> bool:
    """Errors are told by name, since the versions of huggingface_hub use two HTTP libraries."""
    kinds = {kind.__name__ for cause in _causes(error) for kind in type(cause).__mro__}
    return bool(kinds & {"ConnectionError", "TransportError"})


def _patiently(ask: Callable[[], T]) -> T:
    """Ask again while the Hub is busy, after as long as it says."""
    for seconds in _WAITS:
        try:
            return ask()
        except Exception as error:
            if (response := _busy_response(error)) is None:
                raise
            named = response.headers.get("Retry-After", "")
            time.sleep(min(int(named), _LONGEST_WAIT) if named.isdecimal() else seconds)
    return ask()


def listing(name: str, config: str | None, ask: Callable[[], dict[str, Any]]) -> dict[str, Any]:
    """What `ask` finds out about a data set, or if the Hub fails, what it found the last time.

    The cache of files cannot say that, since it holds only those that were read.
    """
    from huggingface_hub import cached_assets_path

    tag = hashlib.sha256(repr((name, config)).encode()).hexdigest()[:16]
    saved = None
    with contextlib.suppress(OSError):  # the cache may be read-only
        saved = cached_assets_path("jaxrl_llm", "listings") / f"{tag}.json"
    if saved and saved.is_file():
        try:
            found = ask()
        except Exception as error:
            if _busy_response(error) is None and not _is_unreachable(error):
                raise
            found = dict(json.loads(saved.read_bytes()))
            found["notes"].append("The Hub did not answer, so this is the version last read.")
            return found
    else:
        found = _patiently(ask)
    if saved:
        with contextlib.suppress(OSError):
            partial = saved.with_suffix(f".{os.getpid()}")
            partial.write_text(json.dumps(found))
            partial.replace(saved)
    return found


def local(file: str) -> Path:
    """A file on this machine, or one at `hf://datasets/OWNER/NAME@COMMIT/PATH` in the cache.

    As the commit is named, a file that is already there takes no request.
    """
    from huggingface_hub import hf_hub_download

    if not file.startswith("hf://"):
        return Path(file)
    name, _, rest = file.removeprefix("hf://datasets/").partition("@")
    commit, _, path = rest.partition("/")
    return Path(hf_hub_download(name, path, repo_type="dataset", revision=commit))
