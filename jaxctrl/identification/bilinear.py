"""A model from bilinear observations, after Sattar, Jedra and Dean."""

from typing import Any

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from jaxctrl.base.checks import as_count
from jaxctrl.base.errors import InputError, checked
from jaxctrl.base.tracing import compiled, settled
from jaxctrl.identification.markov import (
    Design,
    Factors,
    Record,
    Verdict,
    lagged_regression,
    usable_record,
    vetted,
)
from jaxctrl.identification.realisation import as_order, realise, unsupported
from jaxctrl.identification.records import read_pair
from jaxctrl.linalg.lyapunov import stabilised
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
    history, underdetermined = as_count(history, "history", least=1), bool(underdetermined)
    if y.width > 1 and not general:
        raise InputError(f"y = u'Cx is one output, but outputs has {y.width}. Pass general=True.")
    factors = "general" if general else "bilinear"
    record = usable_record(u, y, history, factors, underdetermined)
    order = as_order(order, history, (u.width + bool(general)) * y.width, u.width, "history")
    estimate, verdict, supported = _estimate(record, order, history, factors, underdetermined)
    return checked(vetted(estimate, verdict), supported, unsupported(order))


@compiled
def _estimate(
    record: Record, order: int, history: int, factors: Factors, underdetermined: bool
) -> tuple[BilinearEstimate, Verdict, Bool[Array, ""]]:
    (markov, errors, root), verdict = lagged_regression(record, history, factors, underdetermined)
    # The parameters are stacked as one linear plant's, in units that weigh all channels alike.
    general, u_size, y_size = factors == "general", _size(record.inputs), _size(record.outputs)
    rows = ((jnp.append(1, u_size) if general else u_size)[:, None] / y_size[None]).reshape(-1, 1)
    stacked = markov.reshape(history, len(rows), -1) * (rows * u_size[None])[None]
    (A, B, C, values), supported = realise(stacked, order)
    A, B = stabilised(A, values[:order]), B / u_size[None]
    C = (C / rows).reshape(*markov.shape[1:3], order)
    if general:
        parts = BilinearSystem(A, B, C[0], C[1:]), None, None, markov, errors
    else:
        parts = BilinearSystem(A, B, None, C), markov[:, :, 0], errors[:, :, 0], None, None
    return BilinearEstimate(root, *parts, values), verdict, supported


def _size(values: Float[Array, "T channels"]) -> Float[Array, " channels"]:
    size = jnp.nanmean(jnp.abs(values), axis=0)
    return jnp.where(size > 0, size, 1)
