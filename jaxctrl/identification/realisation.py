"""A state-space model from Markov parameters."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxctrl.base.checks import as_array, as_count
from jaxctrl.base.errors import InputError, checked
from jaxctrl.base.numerics import inverse_root
from jaxctrl.base.tracing import compiled, settled
from jaxctrl.linalg.dense import Square, svd
from jaxctrl.linalg.lyapunov import stabilised
from jaxctrl.models.linear_system import LinearSystem


@settled
def ho_kalman(markov: Any, order: int, *, dt: Any = None) -> LinearSystem:
    """Realise the impulse response `D, C B, C A B, ...`, which is (count, p, m) or flat.

    Noise can make the result unstable; `identify` guards against that.

    Raises:
        InputError: there are too few parameters for this order, or fewer states explain them to
            rounding. Under a transformation the latter gives NaN.
    """
    markov = as_array(markov, "markov", ("count", "p", "m"), ("count",))
    markov = markov[:, None, None] if markov.ndim == 1 else markov
    A, B, C, _ = realise(markov[1:], as_count(order, "order", least=1), stable=False)
    return LinearSystem(A, B, C, markov[0], dt)


def realise(
    markov: Float[Array, "history p m"], order: int, stable: bool
) -> tuple[Square, Array, Array, Float[Array, " k"]]:
    """A, B and C from `C B, C A B, ...`, and the singular values of their Hankel matrix."""
    history, p, m = markov.shape
    if history < (needed := -(-order // p) + -(-order // m)):
        raise InputError(
            f"Order {order} needs a history of at least {needed} Markov parameters, but there are "
            f"{history}. Lengthen the history or lower the order."
        )
    found, supported = _realise(markov, order, stable)
    error = InputError(
        f"The data cannot support order {order}: fewer states explain the Markov parameters to "
        "rounding. Lower the order."
    )
    return checked(found, supported, error)


@compiled
def _realise(markov: Array, order: int, stable: bool) -> tuple[tuple, Array]:
    history, p, m = markov.shape
    # The matrix is as near square as it can be, and holds measured parameters only.
    height = max(range(1, history), key=lambda rows: min(rows * p, (history - rows) * m))
    blocks = np.add.outer(np.arange(height), np.arange(history - height + 1))
    hankel = markov[blocks].swapaxes(1, 2).reshape(height * p, -1)
    left, values, right = svd(hankel[:, :-m])
    left, right, unit = left[:, :order], right[:order], inverse_root(values[:order])
    A = unit[:, None] * (left.T @ hankel[:, m:] @ right.T) * unit[None]
    root = values[:order] * unit
    B, C = root[:, None] * right[:, :m], left[:p] * root[None]
    A = stabilised(A, values[:order]) if stable else A
    return (A, B, C, values), values[order - 1] > 8 * jnp.finfo(A.dtype).eps * values[0]
