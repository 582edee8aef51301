"""Lets the tests of one process share compiled programs.

Each run traces and compiles its own programs, since a user's function may read a global that has
changed since the last run. With tiny models that is nearly all of a run's time. So here a run takes
the programs of an earlier one that had the same method, model, sizes and shapes.

While a test has patched anything with `monkeypatch.setattr`, it gets no program from before the
patch and leaves none for later. The fixture `on_host` patches without that effect.
"""

import copy
import dataclasses
import functools
from collections.abc import Mapping
from pathlib import Path
from types import FunctionType, SimpleNamespace

import jax
import numpy as np
import pytest

import jaxrl_llm
from jaxrl_llm.policies import generation
from jaxrl_llm.run import checks, identity
from jaxrl_llm.sampling import engine
from jaxrl_llm.sampling.compiler import Compiler
from jaxrl_llm.step.numbers import with_numbers
from jaxrl_llm.sweeps import memory
from jaxrl_llm.sweeps.lanes import LaneCompiler
from jaxrl_llm.tasks.toys.running_sum import RunningSum
from jaxrl_llm.text.tokenizer import Tokenizer

_LIBRARY = str(Path(jaxrl_llm.__file__).parent)
# For each patch that is in effect, the latest last: its MonkeyPatch, and the results since then.
_layers = [(None, {})]


class _Itself:
    """Equal only for the same object, which it keeps alive."""

    def __init__(self, value):
        self.value = value

    def __hash__(self):
        return id(self.value)

    def __eq__(self, other):
        return isinstance(other, _Itself) and self.value is other.value


def key_of(x):
    """A hashable value that is equal for two objects only if they trace to the same program."""
    if isinstance(x, FunctionType):
        if not x.__code__.co_filename.startswith(_LIBRARY):
            return x
        cells = [cell.cell_contents for cell in x.__closure__ or ()]
        return x.__code__, key_of([cells, x.__defaults__, x.__kwdefaults__])
    if isinstance(x, functools.partial):
        return type(x), key_of([x.func, x.args, x.keywords])
    if isinstance(x, list | tuple):
        return type(x), *map(key_of, x)
    if isinstance(x, Mapping):
        return type(x), *map(key_of, x.items())
    if isinstance(x, np.ndarray | jax.Array):
        return x.dtype, x.shape, np.asarray(x).tobytes()
    if isinstance(x, Tokenizer):  # of which programs use only the size and the stop strings
        return Tokenizer, x.size, key_of(x.endings.matcher)
    if isinstance(x, SimpleNamespace):
        return key_of(vars(x))
    if dataclasses.is_dataclass(x) and not isinstance(x, type):
        return type(x), *(key_of(getattr(x, field.name)) for field in dataclasses.fields(x))
    return (type(x), x) if type(x).__hash__ else _Itself(x)


def _once(key, make):
    _, results = _layers[-1]
    if key not in results:
        results[key] = make()
    return results[key]


def _remembered(function):
    @functools.wraps(function)
    def remembered(*args, **options):
        return _once(key_of([function, args, options]), lambda: function(*args, **options))

    return remembered


def _leave_out_what_is_unread(compiler, function):
    """Take the models' names out of the setup, and for a sampler most of the method.

    A program that read what is left out would raise.
    """
    setup = compiler.setup
    if isinstance(compiler, generation.PolicyCompiler):
        if hasattr(setup, "base_name"):
            compiler.setup = setup.replace(name=None, base_name=None)
        return
    if hasattr(setup.policy, "base_name"):
        setup = setup.replace(policy=setup.policy.replace(name=None, base_name=None))
    samples = getattr(function, "func", function).__module__ == engine.__name__
    if samples and not isinstance(compiler, LaneCompiler):
        read = ("offline", "prompts", "group", "keep_top", "carry")
        method, top = {x: getattr(setup.method, x) for x in read}, {"top_tokens", "top_logp"}
        compiler.numbers = {}
        setup = setup.replace(
            method=SimpleNamespace(**method),
            needs=SimpleNamespace(responses=setup.needs.responses, inputs=setup.needs.inputs & top),
            **dict.fromkeys(("reward_names", "num_prompts")),
        )
    compiler.setup = setup


def _shapes(compiler, args):
    """All that a program depends on besides its function, with shapes in place of arrays."""
    given = compiler.numbers, compiler.setup, args
    shapes = jax.tree.map(lambda x: (np.shape(x), jax.numpy.result_type(x)), given)
    return shapes, [getattr(compiler, name, None) for name in ("_build", "_mesh")]


def _compile(compiler, function, *args, donate=False, compile_it=Compiler.compile):
    compiler = copy.copy(compiler)
    _leave_out_what_is_unread(compiler, function)

    def make():
        program = compile_it(compiler, function, *args, donate=donate)
        as_traced = jax.tree.structure(compiler.setup).unflatten
        return lambda numbers, setup, *args: program(
            {name: numbers[name] for name in compiler.numbers},
            as_traced(jax.tree.leaves(setup)),
            *args,
        )

    alike = copy.copy(compiler)
    if compiler.numbers and not isinstance(compiler, LaneCompiler):  # whose values are arguments
        method = with_numbers(compiler.setup.method, dict.fromkeys(compiler.numbers, 0.5))
        alike.setup = compiler.setup.replace(method=method)
    return _once(key_of([function, donate, _shapes(alike, args)]), make)


def _lane_bytes(source, numbers, estimate=memory.lane_bytes):
    shapes = _shapes(source.compiler, (source.widest_prompts(), numbers))
    return _once(key_of([estimate, shapes]), lambda: estimate(source, numbers))


def install():
    Compiler.compile, memory.lane_bytes = _compile, _lane_bytes
    checks.dry_run, identity.probed = _remembered(checks.dry_run), _remembered(identity.probed)
    RunningSum.policy = _remembered(RunningSum.policy)  # which trains for several seconds
    patch, undo = pytest.MonkeyPatch.setattr, pytest.MonkeyPatch.undo

    def patch_and_note(self, *args, **options):
        _layers.append((self, {}))
        patch(self, *args, **options)

    def undo_and_note(self):
        owners = [owner for owner, _ in _layers]
        if self in owners:
            first = owners.index(self)
            _layers[first:] = [(owner, {}) for owner in owners[first:] if owner is not self]
        undo(self)

    pytest.MonkeyPatch.setattr, pytest.MonkeyPatch.undo = patch_and_note, undo_and_note


def clear():
    generation._programs_for.cache_clear()
    for _, results in _layers:
        results.clear()
