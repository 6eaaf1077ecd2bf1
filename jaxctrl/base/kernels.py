"""Have a CPU run a loop of small operations as one kernel.

XLA otherwise dispatches each operation apart, at ten times its own cost. From JAX 0.12 it joins a
loop by itself, and before that when it is asked to. Either way the loop must hold no library call:
no LAPACK, no product of two matrices, and no reduction of 4,096 numbers or more.
"""

import functools
import math
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax.core import eval_jaxpr
from jax.extend.core import Primitive, jaxpr_as_fun
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import func, stablehlo
from jax.interpreters import ad, batching, mlir
from jaxtyping import Array, ArrayLike

from jaxctrl.base.shortcuts import differentiable, is_self_contained

Result = TypeVar("Result")

LANES = 8  # a row or a block that fills whole vector registers needs no scalar tail

_TAGS = "mhlo.frontend_attributes"
_ONE_KERNEL = '{xla_cpu_small_call = "true", inlineable = "false"}'
_LONGEST_REDUCTION = 2**12 - 1
_LARGEST_ARITHMETIC = 2**15  # XLA shares a larger operation among the cores
_PLAIN = """
    abs add and atan2 bitcast_convert broadcast_in_dim case cbrt ceil clamp compare concatenate
    constant convert cosine divide dynamic_slice dynamic_update_slice erf erf_inv exponential
    exponential_minus_one floor gather iota is_finite log log_plus_one logistic maximum minimum
    multiply negate not optimization_barrier or pad power reduce_precision remainder reshape return
    reverse round_nearest_afz round_nearest_even rsqrt select shift_left shift_right_arithmetic
    shift_right_logical sign sine slice sqrt square subtract tan tanh transpose while xor call
"""


def hot_loop(loop: Callable[[], Result], batching: Callable | None = None) -> Result:
    """Run `loop`, whose result is a tree of arrays, as one kernel if it can be.

    `batching`, such as `in_turn_if_alone`, wraps a function to change how a `vmap` runs it.
    """
    traced, shapes = jax.make_jaxpr(loop, return_shape=True)()
    inputs = list(traced.consts)
    # Traced again, so that what is kept for derivatives holds no tracer.
    call = jaxpr_as_fun(jax.make_jaxpr(jax.jit(lambda x: eval_jaxpr(traced.jaxpr, x)))(inputs))

    def kernel(inputs: list[Any]) -> list[Any]:
        outputs = call(*(_edge.bind(x, is_exit=False) for x in inputs))
        return [_edge.bind(x, is_exit=True) for x in outputs]

    if batching and is_self_contained(traced.jaxpr):  # any other loop needs the plain `vmap`
        outputs = differentiable(batching, kernel)(inputs)
    else:
        outputs = kernel(inputs)
    return jax.tree.unflatten(jax.tree.structure(shapes), outputs)


def apart(part: Callable[[], Result]) -> Result:
    """Run part of a hot loop as a kernel of its own, since one huge kernel is slow to compile."""

    def kernel_apart() -> Result:
        return part()

    return jax.jit(kernel_apart)()


def on_cpu(there: Callable[..., Result], elsewhere: Callable[..., Result], *args: Any) -> Result:
    """Call one of two functions that give the same result, by the device that will run it."""
    return jax.lax.platform_dependent(*args, cpu=there, default=elsewhere)


def on_this_thread(array: Array) -> Array:
    """An identity, which has a CPU run the whole compiled call on the thread that made it.

    Handing a short call to another thread and back doubles its time. JAX does not hand over one
    that names a host callback, even one that XLA drops. Nor does it cache such a call on disk.
    """

    def with_callback(array: Array) -> Array:
        return jnp.where(False, jax.pure_callback(lambda x: x, array, array), array)

    return on_cpu(with_callback, lambda array: array, array)


def rowwise(function: Callable[[Any], Result], rows: Any) -> Result:
    """`vmap(function)(rows)`. A CPU loops instead, which keeps products out of its libraries."""
    function = jax.jit(function)  # so that it is traced once
    return on_cpu(functools.partial(jax.lax.map, function), jax.vmap(function), rows)


def put(array: Array, part: Array, index: ArrayLike, axis: int = 0) -> Array:
    """`array.at[index].set(part)` along an axis, without the scatter that a kernel cannot hold."""
    return jax.lax.dynamic_update_index_in_dim(
        array, part, index, axis, allow_negative_indices=False
    )


# An identity at the edges of a call. Whether the call can be one kernel is known only once `vmap`
# and `grad` have rewritten it, so each exit asks as it is lowered. In reverse, entries are exits.
_edge = Primitive("kernel_edge")
_edge.def_impl(lambda x, is_exit: x)
_edge.def_abstract_eval(lambda x, is_exit: x)
batching.defvectorized(_edge)
ad.deflinear2(_edge, lambda change, _, is_exit: [_edge.bind(change, is_exit=not is_exit)])


def _lower(context: Any, value: Any, is_exit: bool) -> list[Any]:
    module, call = context.module_context, value.owner
    is_call = getattr(call, "OPERATION_NAME", None) == "func.call"
    if is_exit and is_call and tuple(module.platforms) == ("cpu",) and _TAGS not in call.attributes:
        operations = list(_within(call, module.symbol_table))
        # A CPU gives full precision anyway, but answers a request for it with scalar products.
        for operation in operations:
            if "precision_config" in operation.attributes:
                del operation.attributes["precision_config"]
        is_alone = getattr(module.axis_context, "num_devices", None) == 1
        for each in list(dict.fromkeys(filter(_is_apart, operations))) or [call]:
            if is_alone and all(map(_fits, _within(each, module.symbol_table))):
                _join(each, module)
        call.attributes[_TAGS] = ir.DictAttr.get({})  # so that its other exits pass it by
    return [value]


mlir.register_lowering(_edge, _lower, cacheable=False)


def _join(call: Any, module: Any) -> None:
    """Send a call through a function that XLA is asked to emit as one kernel.

    JAX 0.10 aborts if a kernel has a parameter that was simplified out of use. So there is only
    one, a tuple, and its last entry is a spare that the kernel returns.
    """
    callee = module.symbol_table[call.attributes["callee"].value]
    inputs, outputs = callee.type.inputs, callee.type.results
    spare = ir.RankedTensorType.get([], ir.IntegerType.get_signless(32))

    def define(takes: list[Any], gives: list[Any], body: Callable[..., Any]) -> Any:
        function = func.FuncOp("kernel", (takes, gives), visibility="private", ip=module.ip)
        module.symbol_table.insert(function)
        with ir.InsertionPoint(function.add_entry_block()):
            func.ReturnOp(body(*function.arguments))
        return function

    def unpack(packed: Any) -> Any:
        *arguments, last = (stablehlo.get_tuple_element(packed, k) for k in range(len(inputs) + 1))
        return [*func.CallOp(callee, arguments).results, last]

    def pack(*arguments: Any) -> Any:
        zero = stablehlo.constant(ir.Attribute.parse(f"dense<0> : {spare}"))
        tagged = func.CallOp(kernel, [stablehlo.tuple([*arguments, zero])])
        tagged.attributes[_TAGS] = ir.Attribute.parse(_ONE_KERNEL)
        return tagged.results[: len(outputs)]

    kernel = define([ir.TupleType.get_tuple([*inputs, spare])], [*outputs, spare], unpack)
    call.attributes["callee"] = ir.FlatSymbolRefAttr.get(define(inputs, outputs, pack).name.value)


def _within(operation: Any, functions: Any) -> Iterator[Any]:
    """A StableHLO operation, and all that it holds or calls."""
    yield operation
    if _name(operation) == "call":
        operation = functions[operation.attributes["callee"].value]
    for region in operation.regions:
        for block in region:
            for inner in block:
                yield from _within(inner, functions)


def _is_apart(operation: Any) -> bool:
    return _name(operation) == "call" and "kernel_apart" in operation.attributes["callee"].value


def _fits(operation: Any) -> bool:
    """Whether a kernel can hold it."""
    match _name(operation):
        case "dot_general":
            (fewer, more), (size,) = sorted(_sizes(operation.operands)), _sizes(operation.results)
            axes = str(operation.attributes["dot_dimension_numbers"])
            with_vector = "batching" not in axes and more == fewer * size
            is_long_reduction = size == 1 and more > _LONGEST_REDUCTION
            return "contracting" not in axes or (with_vector and not is_long_reduction)
        case "reduce":
            return max(_sizes(operation.operands)) <= _LONGEST_REDUCTION
        case "add" | "multiply":
            return max(_sizes(operation.results)) <= _LARGEST_ARITHMETIC
        case name:
            return name in _PLAIN.split()


def _name(operation: Any) -> str:
    return operation.operation.name.partition(".")[2]


def _sizes(values: Any) -> list[int]:
    return [math.prod(value.type.shape) for value in values]
