"""The Kalman filter one step at a time, for a sensor that is not known in advance."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from jaxctrl.base.batching import in_any_run
from jaxctrl.base.numerics import times
from jaxctrl.core.system import Action, Observation, State
from jaxctrl.estimation.step import Correction, Spread, condition, linearised, propagate
from jaxctrl.linalg.covariance import covariance_root
from jaxctrl.linalg.dense import Square
from jaxctrl.models.bilinear_system import BilinearSystem


class Belief(NamedTuple):
    """A Gaussian belief about the state, given all outputs before the present one."""

    mean: State
    covariance: Square
    root: Square  # of the covariance, once `rooted`
    rooted: Bool[Array, ""]

    @classmethod
    def of(cls, mean: State, covariance: Square) -> "Belief":
        return cls(mean, covariance, jnp.zeros_like(covariance), jnp.bool_(False))


def observed(
    belief: Belief, C: Float[Array, "p n"], A: Square, process: Square, measurement: Square
) -> tuple[Correction, Belief]:
    """The correction by an output, and the next belief but for its mean.

    From the first step that loses half the digits on, it works on square roots.
    """
    given = belief, C, A, process, measurement
    fixed, fixed_C, fixed_A, *noises = jax.lax.stop_gradient(given)
    quick = condition(Spread(fixed.covariance), fixed_C, Spread(noises[1]))
    accurate = jnp.finfo(C.dtype).eps ** 0.5 * quick.cancellation <= 1
    rooted = in_any_run(belief.rooted | ~accurate)

    def careful() -> tuple[Correction, Square]:
        root = jnp.where(fixed.rooted, fixed.root, covariance_root(fixed.covariance))
        found = condition(Spread(fixed.covariance, root), fixed_C, Spread.of(noises[1]))
        root = propagate(found.spread, fixed_A, Spread.of(noises[0])).root
        assert root is not None
        return found._replace(spread=Spread(found.spread.covariance)), root

    known, root = jax.lax.cond(rooted, careful, lambda: (quick, fixed.root))
    correction = linearised(known, Spread(belief.covariance), C, Spread(measurement))
    covariance = propagate(correction.spread, A, Spread(process)).covariance
    return correction, Belief(belief.mean, covariance, root, rooted)


def advanced(
    belief: Belief, plant: BilinearSystem, u: Action, y: Observation, *noises: Square
) -> Belief:
    """The belief one step on, after acting and then seeing the output."""
    C = plant.sensor(u)
    correction, onward = observed(belief, C, plant.A, *noises)
    filtered = belief.mean + times(correction.gain, y - times(C, belief.mean))
    return onward._replace(mean=plant.predict(filtered, u))
