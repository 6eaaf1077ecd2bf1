"""A `vmap` that keeps its batch on the last axis, so that a CPU's vectors run across the members.

JAX moves a batch to the first axis in every loop and in most arithmetic. With short vectors for
members, XLA then spends most of its time shuffling. Here a traced function is replayed one
operation at a time. A value is batched if it has one axis more than it was traced with.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
from jax.export import is_symbolic_dim
from jax.extend.core import Literal
from jaxtyping import Array

from jaxctrl.base.batching import batched_by
from jaxctrl.base.kernels import LANES, hot_loop, on_cpu
from jaxctrl.base.numerics import add_up
from jaxctrl.base.shortcuts import is_self_contained, shortcut

Result = TypeVar("Result")

_ELEMENTWISE = "add sub mul div max min select_n eq lt le gt ge and or xor add_any"
_QUICK_FORMS = {"custom_jvp_call": "call_jaxpr", "shortcut": "quick"}
_LEAST_BATCH, _BLOCK = 16, 64  # members; a block stays in the cache
SMALL_ARRAY = 64  # a larger one fills vectors by itself
_FEW_TERMS = 8  # a longer sum is left to a reduction


def in_lanes(function: Callable[..., Result]) -> Callable[..., Result]:
    """A lone CPU takes a wide `vmap` of it `lanewise`, in blocks. The result has no derivatives."""

    def rule(member: Callable[..., Result], size: int, shared: Any, rows: Any) -> Result:
        plain = jax.vmap(member, (None, 0))
        if is_symbolic_dim(size) or size < _LEAST_BATCH:  # a further vmap may be wide
            return in_lanes(plain)(shared, rows)
        blocked = partial(_in_blocks, partial(member, shared), size)
        return on_cpu(blocked, partial(plain, shared), rows)

    return batched_by(rule, function) if jax.device_count() == 1 else function


def _in_blocks(function: Callable[[Any], Result], size: int, rows: Any) -> Result:
    blocks = -(-size // _BLOCK)
    width = -(-size // (blocks * LANES)) * LANES

    def block(start: Array) -> Result:
        indices = jnp.minimum(start + jnp.arange(width), size - 1)  # the last fills spare places
        return lanewise(function, jax.tree.map(lambda x: x[indices], rows))

    results = jax.lax.map(block, width * jnp.arange(blocks))
    return jax.tree.map(lambda x: jax.lax.collapse(x, 0, 2)[:size], results)


def lanewise(function: Callable[[Any], Result], rows: Any) -> Result:
    """`vmap(function)(rows)`."""
    first, leaves = jax.tree.map(lambda x: x[0], rows), jax.tree.leaves(rows)
    traced, shapes = jax.make_jaxpr(function, return_shape=True)(first)
    if not is_self_contained(traced.jaxpr):  # then `vmap` must see it whole
        return jax.vmap(function)(rows)
    outputs = _replay(traced, len(leaves[0]), *(jnp.moveaxis(x, 0, -1) for x in leaves), whole=True)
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
    if primitive.name == "jit":
        return _replay(params["jaxpr"], size, *args)
    if primitive.name in _QUICK_FORMS:
        quick = partial(_replay, params[_QUICK_FORMS[primitive.name]], size, whole=True)
        return shortcut(quick, jax.vmap(alone, tuple(axes), -1))(*args)
    if primitive.name == "scan":
        return _scan(operation, args, size)
    lanes = (_spread(x, shape, size) for x, shape in zip(args, shapes, strict=True))
    if primitive.name in _ELEMENTWISE.split():
        return alone(*(jnp.broadcast_to(x, (*result[0], size)) for x in lanes))
    if primitive.name == "reduce" and -1 not in axes[(count := len(result)) :]:
        return alone(*(_spread(x, shapes[0], size) for x in args[:count]), *args[count:])
    if primitive.name == "concatenate":
        return alone(*lanes)
    if primitive.name == "bitcast_convert_type":  # which may join or split the last axis
        return jax.vmap(alone, out_axes=-1)(jnp.moveaxis(args[0], -1, 0))
    if primitive.name == "dot_general" and _is_small_product(operation):
        return [_product(*lanes, summed=params["dimension_numbers"][0])]
    return _by_vmap(alone, axes, args)


def _by_vmap(function: Callable[..., list[Any]], axes: list[Any], args: list[Any]) -> list[Any]:
    """A result that `vmap` finds not to vary gets no batch, so that a branch on it stays one."""

    def parted(*args: Any) -> Any:
        return eqx.partition(function(*args), lambda x: getattr(x, "batch_dim", None) is not None)

    return eqx.combine(*jax.vmap(parted, tuple(axes), (-1, None))(*args))


def _is_small_product(operation: Any) -> bool:
    """Whether it is of two small real arrays, along one axis at most, and in their own dtype."""
    (summed, _), (paired, _) = operation.params["dimension_numbers"]
    left, right, result = (x.aval for x in (*operation.invars, *operation.outvars))
    is_real = left.dtype == right.dtype == result.dtype and jnp.issubdtype(left.dtype, jnp.floating)
    is_small = all(0 < x.size <= SMALL_ARRAY for x in (left, right))
    return is_real and is_small and len(summed) <= 1 and not paired


def _product(left: Array, right: Array, summed: Sequence[Sequence[int]]) -> Array:
    left, right = (
        jnp.moveaxis(x, axes[0], 0) if axes else x[None]
        for x, axes in zip((left, right), summed, strict=True)
    )
    rows, columns = (range(at, at + x.ndim - 2) for at, x in ((1, left), (left.ndim - 1, right)))
    terms = jnp.expand_dims(left, columns) * jnp.expand_dims(right, rows)
    is_spelled = terms.ndim > 2 and len(terms) <= _FEW_TERMS
    return sum(terms[1:], terms[0]) if is_spelled else add_up(terms)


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
