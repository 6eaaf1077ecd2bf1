"""A state-space model from Markov parameters."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from jaxctrl.base.checks import as_count, read_array
from jaxctrl.base.errors import InputError, checked, is_traced
from jaxctrl.base.numerics import inverse_root
from jaxctrl.base.tracing import compiled, settled
from jaxctrl.linalg.dense import Square, svd
from jaxctrl.models.linear_system import LinearSystem


@settled
def ho_kalman(markov: Any, order: int, *, dt: Any = None) -> LinearSystem:
    """Realise the impulse response `D, C B, C A B, ...`, which is (count, p, m) or flat.

    It weighs every entry alike, so give the channels units in which their errors are alike. Noise
    can make the result unstable. `identify` sees to both.

    Args:
        markov: the parameters, as `markov_parameters` and `identify_markov` give them.
        order: the number of states.
        dt: the sample time, to record in the result.

    Raises:
        InputError: there are too few parameters for this order, or fewer states explain them to
            rounding. Under a transformation the latter gives NaN.

    >>> print(jc.ho_kalman([0, 1, 0.5, 0.25], order=1).A.round(3))
    [[0.5]]
    """
    markov = read_array(markov, "markov", ("count", "p", "m"), ("count",))
    markov = markov[:, None, None] if markov.ndim == 1 else markov
    order = as_order(order, max(len(markov) - 1, 0), *markov.shape[1:], name="markov")
    direct = is_traced(markov) or bool(np.asarray(markov)[0].any())
    found = checked(*_ho_kalman(markov, order, direct), unsupported(order))
    return found if dt is None else LinearSystem(found.A, found.B, found.C, found.D, dt)


@compiled
def _ho_kalman(markov: Array, order: int, direct: bool) -> tuple[LinearSystem, Bool[Array, ""]]:
    (A, B, C, _), supported = realise(markov[1:], order)
    return LinearSystem(A, B, C, markov[0] if direct else None), supported


def as_order(order: Any, history: int, p: int, m: int, name: str) -> int:
    """Convert to an order that so many Markov parameters after D can show."""
    order = as_count(order, "order", least=1)
    if not p * m:
        raise InputError(f"{name} needs at least one input and one output.")
    if history < (needed := -(-order // p) + -(-order // m)):
        raise InputError(
            f"Order {order} needs a history of at least {needed} Markov parameters after D, but "
            f"{name} gives {history}. Lengthen it or lower the order."
        )
    return order


def unsupported(order: int) -> InputError:
    return InputError(
        f"The data cannot support order {order}: fewer states explain the Markov parameters to "
        "rounding. Lower the order."
    )


def realise(
    markov: Float[Array, "history p m"], order: int
) -> tuple[tuple[Square, Array, Array, Float[Array, " k"]], Bool[Array, ""]]:
    """A, B, C and the Hankel singular values of `C B, C A B, ...`, and if they show that order."""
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
    return (A, B, C, values), values[order - 1] > 8 * jnp.finfo(A.dtype).eps * values[0]
