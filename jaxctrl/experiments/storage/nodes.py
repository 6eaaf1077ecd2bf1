"""What saving and loading must agree on: how a value is taken apart, and what a class is called.

A file is a tree of nodes, each a JSON object with a `kind`:

    plain, number               None, a bool, an int or a str; a float or a complex, as text
    array, key                  an entry of the archive, named by its path in the tree
    list, tuple, dict           their `parts`
    record                      a Module or NamedTuple: its class's name, and `parts` by field
    pytree, code                what only a template can supply: any other pytree's structure,
                                a function, or a static field that is not data
"""

import dataclasses
import functools
import sys
from collections.abc import Iterator
from types import FunctionType
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

FORMAT, VERSION = "jaxctrl", 1
_PACKAGES = "jaxctrl", "optax"  # whose records load without a template


def is_record_class(cls: Any) -> bool:
    return isinstance(cls, type) and (
        issubclass(cls, eqx.Module) or (issubclass(cls, tuple) and hasattr(cls, "_fields"))
    )


def field_names(cls: Any) -> list[str]:
    if issubclass(cls, tuple):
        return list(cls._fields)  # pyright: ignore[reportAttributeAccessIssue]
    return [field.name for field in dataclasses.fields(cls)]


def static_names(cls: Any) -> set[str]:
    fields = dataclasses.fields(cls) if issubclass(cls, eqx.Module) else ()
    return {field.name for field in fields if field.metadata.get("static")}


def package_of(cls: Any) -> str | None:
    """Only the package is stored with a class's name, so that the class may move within it."""
    package = cls.__module__.partition(".")[0]
    return package if package in _PACKAGES else None


def classes_named(package: Any, name: str) -> set[Any]:
    """The package's records of this name. It looks among loaded modules, and imports nothing."""
    found = [vars(module).get(name) for module in _modules(package, len(sys.modules))]
    return {cls for cls in found if is_record_class(cls) and package_of(cls) == package}


@functools.lru_cache(maxsize=len(_PACKAGES))
def _modules(package: Any, loaded: int) -> list[Any]:
    """The count of all loaded modules is there to tell when the answer is stale."""
    named = list(sys.modules.items()) if package in _PACKAGES else []
    return [module for key, module in named if key.partition(".")[0] == package]


def take_apart(value: Any) -> tuple[str, dict[Any, Any]]:
    """The kind of a value that is not data, and its parts by field, key or position."""
    if is_record_class(type(value)):
        return "record", {name: getattr(value, name) for name in field_names(type(value))}
    if type(value) in (list, tuple, dict):
        return type(value).__name__, dict(value if type(value) is dict else enumerate(value))
    if jax.tree_util.all_leaves([value]):
        return "code", {}
    return "pytree", dict(enumerate(flatten_once(value)[0]))


def flatten_once(value: Any) -> tuple[list[Any], Any]:
    return jax.tree.flatten(value, is_leaf=lambda part: part is not value)


def path_to(path: str, kind: str, key: Any) -> str:
    return f"{path}.{key}" if kind == "record" else f"{path}[{key!r}]"


def settings_of(code: Any) -> dict[str, list[str]]:
    """The name of code and the numbers that it has captured, to hold a template against."""
    function = code
    while _is_partial(function):
        function = function.func
    settings: dict[str, list[str]] = {getattr(function, "__name__", ""): []}
    for name, number in _captured(code, "", set()):
        settings.setdefault(name, []).append(repr(number))
    return settings


def _is_partial(value: Any) -> bool:
    """Not by its class, as JAX's `Partial` hides one of functools' in a lookalike."""
    return all(hasattr(value, name) for name in ("func", "args", "keywords"))


def _is_number(value: Any) -> bool:
    if isinstance(value, np.ndarray | np.generic | jax.Array):
        return value.ndim == 0 and jnp.issubdtype(value.dtype, jnp.floating)
    return isinstance(value, int | float)


def _captured(value: Any, name: str, seen: set[int]) -> Iterator[tuple[str, Any]]:
    if _is_number(value):
        yield name, float(value)
    if id(value) in seen:
        return
    seen.add(id(value))
    parts: list[tuple[str, Any]] = []
    if isinstance(value, FunctionType):
        cells = zip(value.__code__.co_freevars, value.__closure__ or (), strict=True)
        parts = [(f"{key} in {value.__qualname__}", cell.cell_contents) for key, cell in cells]
        defaults = value.__defaults__, [*(value.__kwdefaults__ or {}).values()]
        parts.append((f"the defaults in {value.__qualname__}", defaults))
    elif isinstance(value, jax.tree_util.Partial):  # its arguments are data, which the file gives
        parts = [(name, value.func)]
    elif _is_partial(value):
        parts = [(name, value.func), ("the arguments", value.args), *value.keywords.items()]
    elif isinstance(value, tuple | list):
        parts = [(name, part) for part in value]
    elif package_of(type(value)):  # a wrapper of an optimiser
        own = getattr(value, "__dict__", {})
        parts = [(key, part) for key, part in own.items() if not key.startswith("_")]
    for key, part in parts:
        yield from _captured(part, key, seen)
