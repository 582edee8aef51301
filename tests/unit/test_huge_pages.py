"""The command starts Python again, once, to have glibc use huge pages."""

import os
import subprocess
import sys

import pytest

_PROGRAM = """
import os, pathlib, sys
from jaxrl_llm import __main__ as entry
print("started", flush=True)
entry._KERNEL_SETTING = pathlib.Path(sys.argv[1])
entry._restart_with_huge_pages()
print(os.environ.get("GLIBC_TUNABLES"), sys.argv[2:], sys.stdin.read())
"""
_ON_REQUEST, _OTHER = "always [madvise] never", "glibc.malloc.arena_max=2"


@pytest.mark.parametrize(
    ("kernel", "before", "after", "starts"),
    [
        (_ON_REQUEST, "", "glibc.malloc.hugetlb=1", 2),
        (_ON_REQUEST, _OTHER, f"glibc.malloc.hugetlb=1:{_OTHER}", 2),
        (_ON_REQUEST, "glibc.malloc.hugetlb=0", "glibc.malloc.hugetlb=0", 1),
        ("[always] madvise never", _OTHER, _OTHER, 1),
        (None, _OTHER, _OTHER, 1),
    ],
)
def test_a_restart_keeps_the_arguments_the_input_and_the_users_settings(
    kernel, before, after, starts, tmp_path
):
    if kernel:
        (tmp_path / "enabled").write_text(kernel)
    said = subprocess.check_output(
        [sys.executable, "-c", _PROGRAM, tmp_path / "enabled", "two words"],
        env=os.environ | {"GLIBC_TUNABLES": before},
        input="typed",
        text=True,
    )
    assert said.splitlines() == ["started"] * starts + [f"{after} ['two words'] typed"]
