"""A traced run, known by what it computes and not by the Python that wrote it."""

import hashlib
import math
import re
import weakref
from collections.abc import Hashable, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr, Literal

from jaxctrl.base.errors import InputError, is_traced
from jaxctrl.experiments.storage.archive import is_key


class Program:
    """It equals any other with the same operations and constants, so its code is reused.

    Attributes:
        outputs: the shape and dtype of each named result.
        digest: the same in every process that traces the same computation.
        largest_array: the bytes in the largest array that a run computes.
        is_opaque: whether it takes values from a Python callback, which the digest leaves out.
    """

    def __init__(self, jaxpr: ClosedJaxpr, names: list[str]):
        # Copies, as JAX ignores changes to a NumPy array for as long as a trace holds on to it.
        constants = [x if isinstance(x, jax.Array) else np.array(x) for x in jaxpr.consts]
        self.jaxpr = ClosedJaxpr(jaxpr.jaxpr, constants)
        self.outputs: dict[str, Any] = dict(zip(names, jaxpr.out_avals, strict=True))
        summary = _summarise(jaxpr)
        # That setting changes every random draw, yet leaves no mark on a trace.
        self.digest = digest((names, summary.digest, jax.threefry_partitionable.value))
        self.largest_array = summary.largest_array
        self.is_opaque = any(returns for _, returns in summary.callbacks)
        self._identity = self.digest, summary.callbacks

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Program) and self._identity == other._identity

    def __hash__(self) -> int:
        return hash(self.digest)


class _Summary(NamedTuple):
    digest: str
    largest_array: int
    # Python functions, which no trace can see into, and whether each returns anything.
    callbacks: tuple[tuple[Hashable, bool], ...]


# The trace of a compiled function, such as a rollout, is the same object at every call.
_SUMMARIES: weakref.WeakKeyDictionary[Any, _Summary] = weakref.WeakKeyDictionary()


def digest(value: Any) -> str:
    """A hash of arrays, plain values and containers of them that is the same in every process."""
    return hashlib.sha256(_describe(value).encode()).hexdigest()


def _describe(value: Any) -> str:
    if isinstance(value, str | int | float | None):
        return repr(value)
    if isinstance(value, tuple | list):
        return f"({','.join(map(_describe, value))})"
    if isinstance(value, Mapping):
        return _describe(sorted(value.items()))
    if isinstance(value, Jaxpr | ClosedJaxpr):
        return _summarise(value).digest
    if isinstance(value, type):
        return value.__name__
    if hasattr(value, "__array__"):
        return _describe_array(value)
    # Rules for derivatives and batches, and the layout of arguments, change no result.
    if callable(value) or isinstance(value, jax.tree_util.PyTreeDef):
        return ""
    return re.sub(r" at 0x\w+", "", repr(value))


def _describe_array(value: Any) -> str:
    if is_traced(value):
        raise InputError("sweep cannot run under jit, vmap or grad. Put those inside its function.")
    array = np.asarray(jax.random.key_data(value) if is_key(value) else value)
    if array.dtype == object:
        return _describe(array.tolist())
    contents = hashlib.sha256(array.ravel().view(np.uint8).data).hexdigest()
    return f"{value.dtype}{array.shape}{contents}"


def _summarise(closed: Any) -> _Summary:
    if closed in _SUMMARIES:
        return _SUMMARIES[closed]
    jaxpr, numbers = getattr(closed, "jaxpr", closed), {}

    def define(variable: Any) -> str:
        numbers[variable] = len(numbers)
        return variable.aval.str_short()

    def use(atom: Any) -> Any:
        return (atom.aval.str_short(), atom.val) if isinstance(atom, Literal) else numbers[atom]

    lines = [getattr(closed, "consts", ()), [*map(define, (*jaxpr.constvars, *jaxpr.invars))]]
    sizes, callbacks = [1], []
    for equation in jaxpr.eqns:
        settings = {key: value for key, value in equation.params.items() if key != "name"}
        given, made = [*map(use, equation.invars)], [*map(define, equation.outvars)]
        lines.append((equation.primitive.name, settings, given, made))
        sizes += [_bytes(variable.aval) for variable in equation.outvars]
        callbacks += [(settings["callback"], bool(made))] if "callback" in settings else []
        for inner in jax.tree.leaves(settings):
            if isinstance(inner, Jaxpr | ClosedJaxpr):
                sizes.append(_summarise(inner).largest_array)
                callbacks += _summarise(inner).callbacks
    lines.append([*map(use, jaxpr.outvars)])
    _SUMMARIES[closed] = _Summary(digest(lines), max(sizes), tuple(callbacks))
    return _SUMMARIES[closed]


def _bytes(aval: Any) -> int:
    return math.prod(aval.shape) * aval.dtype.itemsize if hasattr(aval, "dtype") else 0
