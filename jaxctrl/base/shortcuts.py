"""Run a quick form of a function, and differentiate a plain one.

`custom_jvp` would turn `grad(vmap(f))` into a `vmap` of f's derivative. That fails on a branch
that differs between runs. It also assumes, unchecked, that both forms batch each result on the
same axis. The primitive here batches both forms first, on axis zero.
"""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
from jax.dtypes import float0
from jax.extend.core import Primitive, jaxpr_as_fun, subjaxprs
from jax.interpreters import ad, batching, mlir
from jaxtyping import Array

from jaxctrl.base.flat import Flat
from jaxctrl.base.tracing import precise

Result = TypeVar("Result")


def shortcut(quick: Callable[..., Result], plain: Callable[..., Result]) -> Callable[..., Result]:
    """`quick`, with the derivatives of `plain`, which gives the same tree of arrays.

    `plain` is traced later, and only if it is needed. So neither may close over a traced value.
    """

    def wrapper(*args: Any) -> Result:
        flat = Flat.of(args)
        rest = flat.rest

        def of_arrays(function: Callable[..., Result]) -> Callable[..., Result]:
            return lambda *arrays: function(*Flat(arrays, rest).tree())

        traced, shapes = jax.make_jaxpr(of_arrays(quick), return_shape=True)(*flat.arrays)
        if not is_self_contained(traced.jaxpr):
            return plain(*args)
        twin = precise(lambda *arrays: jax.tree.leaves(of_arrays(plain)(*arrays)))
        outputs = _shortcut.bind(*flat.arrays, quick=traced, plain=twin)
        return jax.tree.unflatten(jax.tree.structure(shapes), outputs)

    return wrapper


def differentiable(wrap: Callable, function: Callable[..., Result]) -> Callable[..., Result]:
    """A `shortcut` by `wrap(function)`, where `wrap` changes how a `vmap` is run."""
    return shortcut(wrap(function), function)


def change_in(function: Callable[..., Array], primals: tuple, tangents: tuple) -> Array:
    """The derivative of a function that calls users' code, for use in a `custom_jvp` rule.

    Arguments beyond the tangents are held still. Unlike the result of `jvp`, it can be transposed
    after a `vmap` has batched a branch in it.
    """

    def linear(primals: tuple, tangents: tuple) -> Array:
        value, change = eqx.filter_jvp(function, primals, tangents)
        return jnp.zeros_like(value) if change is None else change

    still = jax.tree.map(lambda _: None, primals[len(tangents) :])
    return shortcut(linear, linear)(primals, tangents + still)


def is_self_contained(program: Any) -> bool:
    """Whether a trace has no effect, such as printing, and reads across no named batch."""
    is_across = any("axis_name" in operation.params for operation in program.eqns)
    return not program.effects and not is_across and all(map(is_self_contained, subjaxprs(program)))


def _run(*args: Any, quick: Any, plain: Callable) -> list[Any]:
    return jaxpr_as_fun(quick)(*args)


def _batch(args: Sequence, axes: Sequence, *, quick: Any, plain: Callable) -> tuple:
    forms = (jax.vmap(form, tuple(axes)) for form in (jaxpr_as_fun(quick), plain))
    outputs = shortcut(*forms)(*args)
    return outputs, [0] * len(outputs)


def _differentiate(args: Sequence, changes: Sequence, *, quick: Any, plain: Callable) -> tuple:
    def is_still(change: Any) -> bool:
        return isinstance(change, ad.Zero) or jax.typeof(change).dtype == float0

    moves = tuple(None if is_still(change) else change for change in changes)
    outputs, moved = eqx.filter_jvp(plain, tuple(args), moves)
    pairs = zip(moved, quick.out_avals, strict=True)
    return outputs, [ad.Zero(like.to_tangent_aval()) if x is None else x for x, like in pairs]


def _transpose(pulls: Sequence, *args: Any, quick: Any, plain: Callable) -> list[Any]:
    linear, fixed = eqx.partition(args, ad.is_undefined_primal, is_leaf=ad.is_undefined_primal)
    zeros = jax.tree.map(lambda x: jnp.zeros_like(x.aval), linear, is_leaf=ad.is_undefined_primal)
    _, pull_back = jax.vjp(lambda linear: plain(*eqx.combine(linear, fixed)), zeros)
    return list(pull_back(list(map(ad.instantiate_zeros, pulls)))[0])


_shortcut = Primitive("shortcut")
_shortcut.multiple_results = True
_shortcut.def_impl(_run)
_shortcut.to_lojax = _run
_shortcut.def_abstract_eval(lambda *_, quick, plain: quick.out_avals)
mlir.register_lowering(_shortcut, mlir.lower_fun(_run))
batching.primitive_batchers[_shortcut] = _batch
ad.primitive_jvps[_shortcut] = _differentiate
ad.primitive_transposes[_shortcut] = _transpose
