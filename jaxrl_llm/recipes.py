"""Build a method from a recipe, which is a function from hyperparameters to a `Method`.

The hyperparameters are checked, and are recorded on the method so that the run folder can list
them.
"""

import dataclasses
import functools
import inspect
import weakref
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeAlias

from jaxrl_llm import _by_name
from jaxrl_llm.errors import require
from jaxrl_llm.method import COUNTS, SETTINGS, Method

Recipe: TypeAlias = Method | Callable[..., Method]
"""A method, or a function from hyperparameters to one."""
_made_by: weakref.WeakKeyDictionary[Method, functools.partial[Method]] = weakref.WeakKeyDictionary()


def _own_settings(recipe: Recipe) -> list[str]:
    """The names of the recipe's parameters. A ready-made `Method` has none."""
    return [] if isinstance(recipe, Method) else list(_by_name.parameters(recipe))


def settings_of(recipe: Recipe) -> list[str]:
    """The names that `configure` accepts for `recipe`."""
    return list(dict.fromkeys([*_own_settings(recipe), *SETTINGS]))


def is_count(recipe: Recipe, name: str) -> bool:
    """Whether a setting is a size or a count, which is declared by annotating it `int`."""
    declared = (
        None if isinstance(recipe, Method) else inspect.signature(recipe).parameters.get(name)
    )
    return name in COUNTS or bool(declared and declared.annotation in (int, "int"))


def _check_kind(name: str, value: Any, default: Any, declared: str) -> None:
    """Refuse a value of the wrong kind for a setting that is a switch or a number.

    The kind is told from the setting's `default`, and from `declared`, which is its type annotation
    as text, or "" if it has none.
    """
    if isinstance(default, bool):
        require(isinstance(value, bool), f"{name} must be true or false, not {value!r}.")
    elif isinstance(default, int | float) or declared.startswith("float"):
        wrong = isinstance(value, str | list | tuple)
        missing = value is None and declared and "None" not in declared
        require(not (wrong or missing), f"{name} must be a number, not {value!r}.")


def _with(method: Method, values: Mapping[str, Any], **labels: Any) -> Method:
    """Copy `method` with these settings, refusing those of AdamW if it uses another optimiser."""
    changed = dataclasses.replace(method, **values, **labels)
    idle = [name for name in ("weight_decay", "b1", "b2") if name in values]
    require(
        changed.optimizer is None or not idle,
        f"{', '.join(idle)} belongs to AdamW, which optimizer replaces. Set it on your optimizer.",
    )
    if method in _made_by:
        _made_by[changed] = _made_by[method]
    return changed


def configure(recipe: Recipe, **values: Any) -> Method:
    """Build a method from a recipe and some settings.

    Args:
        recipe: A function that returns a `Method`, or a `Method` itself.
        **values: The settings. Those that are parameters of the recipe are passed to it. The others
            must be in `method.SETTINGS`, and are set on the method that it returns.

    Returns:
        The method. If the recipe is a function, its name and hyperparameters are recorded on it.

    Raises:
        InputError: If a setting is unknown, or its value is of the wrong kind.
    """
    valid = settings_of(recipe)
    unknown = [name for name in values if name not in valid]
    require(
        not unknown,
        f"This method has no setting {', '.join(unknown)}. It has: {', '.join(valid)}.",
    )
    if choose := getattr(recipe, "other_defaults", None):
        values = choose(values) | values
    defaults = {} if isinstance(recipe, Method) else _by_name.defaults(recipe)
    declared = Method.__annotations__ | getattr(recipe, "__annotations__", {})
    for key, value in values.items():
        default = defaults.get(key, getattr(Method, key, None))
        _check_kind(key, value, default, str(declared.get(key, "")).removeprefix("typing.Union["))
    if isinstance(recipe, Method):
        return _with(recipe, values) if values else recipe
    own = {name: values.pop(name) for name in _own_settings(recipe) if name in values}
    method = _by_name.call(recipe, own)
    name = _by_name.name_of(recipe)
    require(
        isinstance(method, Method), f"{name} must return a Method, not {type(method).__name__}."
    )
    recorded = {**method.hyperparameters, **defaults, **own}
    return _with(method, values, name=name.replace("_", "-"), hyperparameters=recorded)


def paper(recipe: Callable[..., Method]) -> Callable[..., Method]:
    """Decorate a recipe so that calling it goes through `configure`.

    It then also accepts the settings that all methods share, such as `lr`, and records its
    hyperparameters on the method.
    """

    @functools.wraps(recipe)
    def build(**values: Any) -> Method:
        method = configure(recipe, **values)
        arguments = {name: method.hyperparameters[name] for name in _own_settings(recipe)}
        _made_by[method] = functools.partial(recipe, **arguments)
        return method

    own = inspect.signature(recipe)
    rest = inspect.Parameter("settings", inspect.Parameter.VAR_KEYWORD)
    vars(build)["__signature__"] = own.replace(parameters=[*own.parameters.values(), rest])
    return build


def made_by(method: Method) -> functools.partial[Method] | None:
    """The call of a built-in recipe that made `method`, if only its `SETTINGS` changed since."""
    return _made_by.get(method)


def borrows(*names: str) -> Callable[[Callable[..., Method]], Callable[..., Method]]:
    """Make a decorator that marks the settings which a method's own paper does not have.

    Such a setting exists so that the method can serve as a baseline with another paper's loss. The
    mark matters only in a sweep of several methods: see `settings_among`.
    """

    def mark(recipe: Callable[..., Method]) -> Callable[..., Method]:
        vars(recipe)["borrowed"] = names
        return recipe

    return mark


def settings_among(recipe: Recipe, recipes: Iterable[Recipe]) -> list[str]:
    """The settings that apply to `recipe` when all the `recipes` are given the same ones.

    A setting that `recipe` only borrows is left out if any of the recipes has it as its own. For
    example, `kl_coef` in a sweep of GRPO and Dr. GRPO changes GRPO alone.
    """
    owned = {x for each in recipes for x in settings_of(each) if x not in _borrowed(each)}
    return [x for x in settings_of(recipe) if not (x in _borrowed(recipe) and x in owned)]


def _borrowed(recipe: Recipe) -> tuple[str, ...]:
    return getattr(recipe, "borrowed", ())


def other_defaults(
    choose: Callable[[Mapping[str, Any]], dict[str, Any]],
) -> Callable[[Callable[..., Method]], Callable[..., Method]]:
    """Make a decorator for a recipe in which some defaults depend on the other settings.

    `choose` takes the settings that were given, and returns the defaults that then apply.
    """

    def mark(recipe: Callable[..., Method]) -> Callable[..., Method]:
        vars(recipe)["other_defaults"] = choose
        return recipe

    return mark
