"""A `vmap` that keeps its batch on the last axis, so that a CPU's vectors run across the members.

JAX moves a batch to the first axis in every loop and in most arithmetic. With short vectors for
members, XLA then spends most of its time shuffling. Here a traced function is replayed one
operation at a time. A value is batched if it has one axis more than it was traced with.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax.custom_batching import custom_vmap
from jax.extend.core import Literal
from jaxtyping import Array

from jaxctrl.base.kernels import hot_loop
from jaxctrl.base.tracing import differentiable, precise, shortcut
from jaxctrl.preferences.sphere import add_up

Result = TypeVar("Result")

_ELEMENTWISE = {"add", "sub", "mul", "div", "max", "min", "select_n", "eq", "lt", "le", "gt", "ge"}


def lanewise(function: Callable[[Array], Result], rows: Array) -> Result:
    """`vmap(function)(rows)`."""
    traced, shapes = jax.make_jaxpr(function, return_shape=True)(rows[0])
    outputs = _replay(traced, len(rows), jnp.moveaxis(rows, 0, -1), whole=True)
    return jax.tree.unflatten(jax.tree.structure(shapes), [jnp.moveaxis(x, -1, 0) for x in outputs])


def _replay(traced: Any, size: int, *args: Any, whole: bool = False) -> list[Any]:
    """The results for a batch of this size. With `whole`, even those that do not vary have it."""
    program = traced.jaxpr
    values = dict(zip([*program.constvars, *program.invars], [*traced.consts, *args], strict=True))

    def read(names: Sequence[Any]) -> list[Any]:
        return [name.val if isinstance(name, Literal) else values[name] for name in names]

    for operation in program.eqns:
        outputs = _apply(operation, read(operation.invars), size)
        values.update(zip(operation.outvars, outputs, strict=True))
    results = zip(read(program.outvars), traced.out_avals, strict=True)
    return [_spread(x, like.shape, size) if whole else x for x, like in results]


def _apply(operation: Any, args: list[Any], size: int) -> list[Any]:
    primitive, params = operation.primitive, operation.params
    shapes, result = ([x.aval.shape for x in xs] for xs in (operation.invars, operation.outvars))

    def alone(*args: Any) -> list[Any]:
        with operation.ctx.manager:
            outputs = primitive.bind(*args, **primitive.get_bind_params(params))
        return outputs if primitive.multiple_results else [outputs]

    axes = [-1 if jnp.ndim(x) > len(shape) else None for x, shape in zip(args, shapes, strict=True)]
    if -1 not in axes:
        return alone(*args)
    plain = jax.vmap(alone, tuple(axes), -1)
    if primitive.name == "jit":
        return _replay(params["jaxpr"], size, *args)
    if primitive.name == "custom_jvp_call":
        quick = partial(_replay, params["call_jaxpr"], size, whole=True)
        return differentiable(_batch_first, shortcut(quick, plain))(*args)
    if primitive.name == "scan":
        return _scan(operation, args, size)
    if primitive.name in _ELEMENTWISE:
        lanes = (_spread(x, shape, size) for x, shape in zip(args, shapes, strict=True))
        return alone(*(jnp.broadcast_to(x, (*result[0], size)) for x in lanes))
    if primitive.name == "reduce" and -1 not in axes[(count := len(result)) :]:
        return alone(*(_spread(x, shapes[0], size) for x in args[:count]), *args[count:])
    if primitive.name == "dot_general" and _is_inner_product(operation):
        left, right = (_spread(x, shape, size) for x, shape in zip(args, shapes, strict=True))
        return [add_up(left * right)]
    return plain(*args)


def _is_inner_product(operation: Any) -> bool:
    """Whether it takes two real vectors to a number of their own dtype."""
    left, right, result = (x.aval for x in (*operation.invars, *operation.outvars))
    is_real = left.dtype == right.dtype == result.dtype and jnp.issubdtype(left.dtype, jnp.floating)
    return is_real and (left.ndim, right.ndim, result.ndim) == (1, 1, 0)


def _scan(operation: Any, args: list[Any], size: int) -> list[Any]:
    body, length, reverse = (operation.params[name] for name in ("jaxpr", "length", "reverse"))

    def count_whole(names: Sequence[Any], inside: Sequence[Any]) -> int:
        return sum(x.aval.ndim == y.ndim for x, y in zip(names, inside, strict=True))

    # The arguments are constants, the carry and rows. Only rows lose an axis in the body.
    carried = count_whole(operation.outvars, body.out_avals)
    first = (last := count_whole(operation.invars, body.in_avals)) - carried
    constants, carry, rows = args[:first], args[first:last], args[last:]

    @jax.jit
    def step(carry: list[Any], row: list[Any]) -> tuple[list[Any], list[Any]]:
        outputs = _replay(body, size, *constants, *carry, *row)
        return list(map(widened, outputs, carry, body.out_avals)), outputs[carried:]

    def widened(x: Any, other: Any, like: Any) -> Any:
        return _spread(x, like.shape, size) if jnp.ndim(other) > like.ndim else x

    row = [jax.ShapeDtypeStruct(x.shape[1:], x.dtype) for x in rows]
    while True:  # until the batch has reached all that it will
        wider = list(map(widened, carry, step.eval_shape(carry, row)[0], body.out_avals))
        if list(map(jnp.ndim, wider)) == list(map(jnp.ndim, carry)):
            break
        carry = wider
    carry, series = hot_loop(lambda: jax.lax.scan(step, carry, rows, length, reverse))
    return [*carry, *series]


def _spread(value: Any, shape: tuple[int, ...], size: int) -> Array:
    """A value that was traced with this shape, with a batch if it has none."""
    if jnp.ndim(value) > len(shape):
        return value
    return jax.lax.broadcast_in_dim(value, (*shape, size), range(len(shape)))


def _batch_first(function: Callable[..., Result]) -> Callable[..., Result]:
    """A further `vmap` must batch the results as it does their derivatives: all, on axis zero."""
    wrapped = custom_vmap(function)

    @wrapped.def_vmap
    def _(size: int, batched: list[Any], *args: Any) -> tuple[Any, Any]:
        axes = jax.tree.map(lambda varies: 0 if varies else None, tuple(batched))
        result = _batch_first(precise(jax.vmap(function, axes)))(*args)
        return result, jax.tree.map(lambda _: True, result)

    return wrapped
