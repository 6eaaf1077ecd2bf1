"""The Kalman filter that a long record settles to."""

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxctrl.base.errors import InputError
from jaxctrl.base.numerics import symmetric
from jaxctrl.base.tracing import cast, compiled, float_dtype, settled
from jaxctrl.estimation.kalman import filter_model
from jaxctrl.linalg.accuracy import Error, accurate
from jaxctrl.linalg.dense import Square
from jaxctrl.linalg.riccati import Riccati, is_stabilisable, stabilising_solution
from jaxctrl.models.linear_system import LinearSystem, as_time_invariant
from jaxctrl.models.noise import GaussianNoise, as_noise


class SteadyKalman(eqx.Module):
    """Both forms of the steady filter. With the innovation `e = y_t - C x_{t|t-1} - D u_t`:

        x_{t|t}   = x_{t|t-1} + filter_gain e
        x_{t+1|t} = A x_{t|t-1} + B u_t + predictor_gain e

    python-control's `dlqe` returns the predictor's gain and covariance.
    """

    filter_gain: Float[Array, "n p"]
    predictor_gain: Float[Array, "n p"]
    filtered_covariance: Square
    predicted_covariance: Square
    innovation_covariance: Float[Array, "p p"]


@settled
def steady_state_kalman(system: LinearSystem, noise: GaussianNoise) -> SteadyKalman:
    """The gains and covariances of the stable filter for constant matrices.

    Raises:
        StabilityError: there is no such filter. Under a transformation it is NaN instead.
        PrecisionError: rounding in this dtype could spoil the third digit of the covariance.
    """
    system = as_time_invariant(system)
    if as_noise(noise).steps is not None:
        raise InputError("noise varies in time, so the filter has no steady state.")

    def explain() -> str:
        if not is_stabilisable(system.A.T, system.C.T):
            return (
                "(A, C) is not detectable: the outputs do not show a mode that is on or outside "
                "the unit circle. Add a sensor that does, or remove the mode."
            )
        return (
            "There is no stable steady filter: the process noise misses a mode on the unit "
            "circle, or an output has no noise in it at all. Add noise there."
        )

    return accurate(*_steady(system, noise), explain)


@compiled
def _steady(system: LinearSystem, noise: GaussianNoise) -> tuple[SteadyKalman, Error]:
    (A, C, process, measurement, _), _ = filter_model(*cast((system, noise), float_dtype(system)))
    dual = Riccati(A.T, C.T, process, measurement, jnp.zeros_like(C.T))
    P, error = stabilising_solution(dual)
    # With no time passing, a step of the same recursion is the correction, in Joseph's form.
    still = dual._replace(A=jnp.eye(len(P), dtype=P.dtype), Q=jnp.zeros_like(P))
    gain = still.gain(P)
    covariances = still.step(P, gain), P, symmetric(dual.curvature(P))
    return SteadyKalman(gain.T, A @ gain.T, *covariances), error
