"""MkDocs hooks: fill the reference from the code, and typeset the formulas.

The formulas become MathML, which browsers draw themselves, so they need no script or network.
"""

import contextlib
import html
import io
import logging
import os
import re
from pathlib import Path
from typing import Any
from unittest import mock

from latex2mathml.converter import convert

import jaxrl_llm
from jaxrl_llm import cli

_FORMULA = re.compile(r'<(span|div) class="arithmatex">\\[(\[](.*?)\\[)\]]</\1>', re.DOTALL)
_log = logging.getLogger("mkdocs.generate")


def _help(command: str) -> str:
    said = io.StringIO()
    with (
        mock.patch.dict(os.environ, COLUMNS="90"),
        contextlib.redirect_stdout(said),
        contextlib.suppress(SystemExit),
    ):
        cli.main([command, "--help"])
    return f"## {command}\n\n```text\n{said.getvalue()}```\n"


def _generated(marker: re.Match[str]) -> str:
    """What replaces `<!-- generated: WHAT -->`: a part of the reference, or the changelog."""
    what = marker[1]
    if what == "changelog":
        text = (Path(__file__).parents[1] / "CHANGELOG.md").read_text("utf-8")
        return text.replace("](docs/", "](")
    if what == "commands":
        return "\n".join(_help(command) for command in cli.COMMANDS)
    if what == "top level":
        names = [name for name in jaxrl_llm.__all__ if not _has_a_page(name)]
        return "\n\n".join(f"::: jaxrl_llm.{name}" for name in names)
    return f"::: {what}"


def _has_a_page(name: str) -> bool:
    return os.path.exists(os.path.join(os.path.dirname(__file__), "reference", f"{name}.md"))


def on_page_markdown(markdown: str, **_: Any) -> str:
    return re.sub(r"<!-- generated: (.+) -->", _generated, markdown)


def on_page_content(content: str, page: Any, **_: Any) -> str:
    def typeset(formula: re.Match[str]) -> str:
        display = "block" if formula[1] == "div" else "inline"
        mathml: str = convert(html.unescape(formula[2]), display=display)
        if unknown := re.search(r"\\\w+|<mi>&</mi>", mathml):
            _log.warning("%s: cannot typeset %s in %s", page.file.src_uri, unknown[0], formula[2])
        return mathml

    return _FORMULA.sub(typeset, content)
