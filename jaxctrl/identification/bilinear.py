"""A model from bilinear observations, after Sattar, Jedra and Dean."""

from typing import Any

import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxctrl.base.checks import as_count
from jaxctrl.base.errors import InputError
from jaxctrl.base.tracing import compiled, settled
from jaxctrl.identification.markov import Design, lagged_regression
from jaxctrl.identification.realisation import realise
from jaxctrl.identification.records import read_pair
from jaxctrl.models.bilinear_system import BilinearSystem


class BilinearEstimate(Design):
    """What `identify_bilinear` returns.

    Attributes:
        system: a stable realisation, in a basis of its own.
        markov: `C A^k B` of the model `y = u'C x`; None for the general model.
        errors: their standard errors. Twice these cover about 95%.
        general_markov: `C0 A^k B` and then each `Cu[i] A^k B`; None for the first model.
        general_errors: their standard errors.
        singular_values: of the Hankel matrix in standard units. A drop shows the order.
    """

    system: BilinearSystem
    markov: Float[Array, "history m m"] | Any
    errors: Float[Array, "history m m"] | Any
    general_markov: Float[Array, "history 1+m p m"] | Any
    general_errors: Float[Array, "history 1+m p m"] | Any
    singular_values: Float[Array, " k"]


@settled
def identify_bilinear(
    inputs: Any,
    outputs: Any,
    order: int,
    history: int,
    *,
    general: bool = False,
    underdetermined: bool = False,
) -> BilinearEstimate:
    """Fit `x' = A x + B u + w`, `y = u'C x + v` to the record of a stable plant.

    It regresses `y_t` on the products of `u_t` with the `history` inputs before it, and realises
    the Markov parameters by Ho and Kalman's method. Memory does not grow with the design matrix.

    Args:
        inputs: a (T, m) array, or any form that `identify` takes. White inputs with no mean keep
            what the plant remembers beyond `history` from biasing the estimate.
        outputs: a (T,) array, or (T, p) for the general model. A step with a NaN is left out.
        order: the number of states.
        history: how many Markov parameters to estimate. A slow plant wants a long one.
        general: fit `y = (C0 + sum_i u[i] Cu[i]) x + v`.
        underdetermined: allow too few or too poor data, and give the solution of least norm.

    Raises:
        InputError: the data do not determine a model of this order. NaN under a transformation.
        StabilityError: the outputs grow without bound. NaN under a transformation.
    """
    u, y = read_pair(inputs, outputs, allow="both")
    order, history = as_count(order, "order", least=1), as_count(history, "history", least=1)
    if y.width > 1 and not general:
        raise InputError(f"y = u'Cx is one output, but there are {y.width}. Pass general=True.")
    factors = "general" if general else "bilinear"
    markov, errors, root = lagged_regression(u, y, history, factors, underdetermined)
    standard, units = _standardised(markov, u.values, y.values, general)
    A, B, C, values = realise(standard, order, stable=True)
    system, parameters = _in_data_units(A, B, C, units, markov, errors, general)
    return BilinearEstimate(root, system, *parameters, singular_values=values)


@compiled
def _standardised(markov: Array, u: Array, y: Array, general: bool) -> tuple[Array, tuple]:
    """Stack the parameters as those of one linear plant, in units that weigh all channels alike."""
    u_size, y_size = (_size(x.astype(markov.dtype)) for x in (u, y))
    factors = jnp.append(1, u_size) if general else u_size
    rows = (factors[:, None] / y_size[None]).reshape(-1, 1)
    stacked = markov.reshape(len(markov), len(rows), -1)
    return stacked * (rows * u_size[None])[None], (rows, u_size)


def _size(values: Float[Array, "T channels"]) -> Float[Array, " channels"]:
    size = jnp.nanmean(jnp.abs(values), axis=0)
    return jnp.where(size > 0, size, 1)


@compiled
def _in_data_units(
    A: Array, B: Array, C: Array, units: tuple, markov: Array, errors: Array, general: bool
) -> tuple[BilinearSystem, tuple[Any, Any, Any, Any]]:
    C = (C / units[0]).reshape(*markov.shape[1:3], len(A))
    system = BilinearSystem(A, B / units[1][None], *((C[0], C[1:]) if general else (None, C)))
    flat = markov[:, :, 0], errors[:, :, 0]
    return system, (None, None, markov, errors) if general else (*flat, None, None)
