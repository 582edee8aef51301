"""The templates of the pages, which escape all that they are given."""

import functools

import jinja2

from jaxrl_llm.report import as_text, responses


@functools.cache
def _environment() -> jinja2.Environment:
    loader = jinja2.PackageLoader(__package__, ".")
    pages = jinja2.Environment(loader=loader, autoescape=True, trim_blocks=True, lstrip_blocks=True)
    pages.filters |= {"text": as_text.text, "turns": as_text.turns, "number": as_text.number}
    pages.filters["response"] = responses.LoggedResponse
    return pages


def template(name: str) -> jinja2.Template:
    return _environment().get_template(f"{name}.html.jinja")
