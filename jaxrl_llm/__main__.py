"""The `jaxrl-llm` command, which is also `python -m jaxrl_llm`."""

import os
import sys
from pathlib import Path

_TUNABLES, _HUGE_PAGES = "GLIBC_TUNABLES", "glibc.malloc.hugetlb"
_RESTARTED = "JAXRL_LLM_RESTARTED"  # glibc hides its own variable from a privileged Python
_KERNEL_SETTING = Path("/sys/kernel/mm/transparent_hugepage/enabled")


def _restart_with_huge_pages() -> None:
    """Start Python again with `malloc` asking for huge pages, if Linux gives them only on request.

    On a CPU, each call of a compiled program takes fresh memory for its temporary arrays. In pages
    of 4 KB, getting that memory is a large part of an update. glibc reads the setting only as a
    process starts. A user's own value for it is left alone.
    """
    tunables = os.environ.get(_TUNABLES, "")
    if os.environ.pop(_RESTARTED, None) or _HUGE_PAGES in tunables:
        return
    try:
        if "[madvise]" in _KERNEL_SETTING.read_text():
            added = {_TUNABLES: f"{_HUGE_PAGES}=1:{tunables}".rstrip(":"), _RESTARTED: "1"}
            os.execve(sys.executable, [sys.executable, *sys.orig_argv[1:]], os.environ | added)
    except OSError:  # there are no huge pages here, and the command works without them
        return


def command() -> int:
    _restart_with_huge_pages()
    from jaxrl_llm.cli import main

    return main()


if __name__ == "__main__":
    sys.exit(command())
