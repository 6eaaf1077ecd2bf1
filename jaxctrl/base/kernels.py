"""Have a CPU run a loop of small operations as one kernel.

XLA otherwise dispatches each operation apart, at ten times its own cost. From JAX 0.12 it joins a
loop by itself, and before that when it is asked to. Either way the loop must hold no library call:
no LAPACK, no product of two matrices, and no reduction of 4,096 numbers or more.
"""

import math
from collections.abc import Callable
from typing import Any, TypeVar

import jax
from jax.extend.core import Primitive
from jax.extend.mlir import ir
from jax.interpreters import ad, batching, mlir

Result = TypeVar("Result")

_LONGEST_REDUCTION = 2**12 - 1
_LARGEST_ARITHMETIC = 2**14  # XLA shares a larger operation among the cores
_PLAIN = """
    abs add and atan2 bitcast_convert broadcast_in_dim case cbrt ceil clamp compare concatenate
    constant convert cosine divide dynamic_slice dynamic_update_slice erf erf_inv exponential
    exponential_minus_one floor gather iota is_finite log log_plus_one logistic maximum minimum
    multiply negate not optimization_barrier or pad power remainder reshape return reverse
    round_nearest_afz round_nearest_even rsqrt select shift_left shift_right_arithmetic
    shift_right_logical sign sine slice sqrt square subtract tan tanh transpose while xor
"""


def hot_loop(loop: Callable[[], Result]) -> Result:
    """Run `loop`, whose result is a tree of arrays, in the way that suits a CPU."""
    if jax.__version_info__ >= (0, 12):
        # A CPU gives full precision anyway, but answers a request for it with scalar products.
        unasked = jax.default_matmul_precision("default")(loop)
        return jax.lax.platform_dependent(cpu=unasked, default=lambda: loop())
    call, inputs = jax.closure_convert(lambda: loop())
    outputs = jax.jit(call)(*(_edge.bind(x, is_exit=False) for x in inputs))
    return jax.tree.map(lambda x: _edge.bind(x, is_exit=True), outputs)


# An identity at the edges of a call. Whether the call can be one kernel is known only once `vmap`
# and `grad` have rewritten it, so each exit asks as it is lowered. In reverse, entries are exits.
_edge = Primitive("kernel_edge")
_edge.def_impl(lambda x, is_exit: x)
_edge.def_abstract_eval(lambda x, is_exit: x)
batching.defvectorized(_edge)
ad.deflinear2(_edge, lambda change, _, is_exit: [_edge.bind(change, is_exit=not is_exit)])


def _lower(context: Any, value: Any, is_exit: bool) -> list[Any]:
    module, call = context.module_context, value.owner
    alone = (*module.platforms, getattr(module.axis_context, "num_devices", 0)) == ("cpu", 1)
    if is_exit and alone and getattr(call, "OPERATION_NAME", None) == "func.call":
        wish = {"xla_cpu_small_call": "true", "inlineable": "false"}
        if "mhlo.frontend_attributes" not in call.attributes and _fits(call, module.symbol_table):
            attributes: Any = {name: ir.StringAttr.get(text) for name, text in wish.items()}
            call.attributes["mhlo.frontend_attributes"] = ir.DictAttr.get(attributes)
    return [value]


mlir.register_lowering(_edge, _lower, cacheable=False)


def _fits(operation: Any, functions: Any) -> bool:
    """Whether a kernel can hold this StableHLO operation and all that it calls."""
    name = operation.operation.name.partition(".")[2]
    if name == "call":
        operation = functions[operation.attributes["callee"].value]
    elif name == "dot_general":
        (fewer, more), (result,) = sorted(_sizes(operation.operands)), _sizes(operation.results)
        axes = str(operation.attributes["dot_dimension_numbers"])
        return "contracting" not in axes or ("batching" not in axes and more == fewer * result)
    elif name == "reduce":
        return max(_sizes(operation.operands)) <= _LONGEST_REDUCTION
    elif name in ("add", "multiply"):
        return max(_sizes(operation.results)) <= _LARGEST_ARITHMETIC
    elif name not in _PLAIN.split():
        return False
    blocks = (block for region in operation.regions for block in region)
    return all(_fits(inner, functions) for block in blocks for inner in block)


def _sizes(values: Any) -> list[int]:
    return [math.prod(value.type.shape) for value in values]
