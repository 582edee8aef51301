"""The examples in the formulas' docstrings are right, and every public formula is documented."""

import doctest
import importlib
import inspect
import pkgutil
import re

import jax
import jax.numpy as jnp
import pytest

from jaxrl_llm import advantages, clipping, diagnostics, losses, methods

FORMULAS = (advantages, clipping, diagnostics, losses)
NUMBER = re.compile(r"-?\d+\.?\d*(?:e[-+]?\d+)?")


def short_name(module):
    return module.__name__.removeprefix("jaxrl_llm.")


def with_submodules(module):
    found = pkgutil.iter_modules(getattr(module, "__path__", []), f"{module.__name__}.")
    return [module, *(importlib.import_module(x.name) for x in found)]


def public(*modules):
    return {f"{short_name(x)}.{name}": getattr(x, name) for x in modules for name in x.__all__}


EXAMPLES = {
    test.name.removeprefix("jaxrl_llm."): test
    for package in (*FORMULAS, methods)
    for module in with_submodules(package)
    for test in doctest.DocTestFinder().find(module)
    if test.examples
}
FUNCTIONS = {name: x for name, x in public(*FORMULAS).items() if inspect.isfunction(x)} | {
    f"losses.Loss.{name}": x
    for name, x in vars(losses.Loss).items()
    if inspect.isfunction(x) and (name == "__call__" or not name.startswith("_"))
}
DOCUMENTED = FUNCTIONS | public(methods)
RECORDS = {name: x for name, x in public(*FORMULAS).items() if hasattr(x, "_fields")}


class ThreeDecimals(doctest.OutputChecker):
    """Compares numbers to three decimals, and the text around them without its white space."""

    def check_output(self, want, got, optionflags):
        texts = ["".join(NUMBER.sub("#", x).split()) for x in (want, got)]
        shown, printed = ([float(number) for number in NUMBER.findall(x)] for x in (want, got))
        return texts[0] == texts[1] and printed == pytest.approx(shown, abs=5.1e-4)


def entries(documented, section):
    """The names that a section of a Google-style docstring describes, in order."""
    body = re.search(rf"^{section}:\n((?: .*\n?)*)", inspect.getdoc(documented), re.MULTILINE)
    return re.findall(r"^    \**(\w+): \S", body[1], re.MULTILINE) if body else []


@pytest.mark.parametrize("name", EXAMPLES)
def test_an_example_prints_what_it_shows(name):
    """An example sees only the imports that its module's docstring says it assumes."""
    test, report = EXAMPLES[name], []
    test.globs = {"jax": jax, "jnp": jnp, **{short_name(x): x for x in FORMULAS}}
    result = doctest.DocTestRunner(ThreeDecimals(), verbose=False).run(test, out=report.append)
    assert not result.failed, "".join(report)


@pytest.mark.parametrize(
    ("printed", "accepted"),
    [
        ("[[ 0.33333334 -0.        ]]", True),
        ("[[0.3332 1e-08]]", True),
        ("[[0.334 0.]]", False),
        ("[[-0.333 0.]]", False),
        ("[[0.333 nan]]", False),
        ("[0.333 0.]", False),
        ("", False),
    ],
)
def test_an_example_may_differ_only_by_rounding(printed, accepted):
    assert ThreeDecimals().check_output("[[0.333 0.   ]]", printed, 0) == accepted


@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_formula_has_an_example_that_uses_it_and_shows_a_result(name):
    function = FUNCTIONS[name]
    place = f"{function.__module__}.{function.__qualname__}".removeprefix("jaxrl_llm.")
    assert "\nExamples:\n" in inspect.getdoc(function)
    examples = EXAMPLES[place].examples
    assert any(x.want for x in examples)
    assert name.endswith("__call__") or any(f".{function.__name__}(" in x.source for x in examples)


@pytest.mark.parametrize("name", DOCUMENTED)
def test_a_function_documents_its_parameters_and_its_result(name):
    function = inspect.unwrap(DOCUMENTED[name])  # a method, without the settings that all share
    parameters = [x for x in inspect.signature(function).parameters if x != "self"]
    assert entries(function, "Args") == parameters
    assert "\nReturns:\n" in inspect.getdoc(function)


@pytest.mark.parametrize("name", RECORDS)
def test_a_record_documents_its_fields(name):
    assert entries(RECORDS[name], "Attributes") == list(RECORDS[name]._fields)
