"""The gradient response controller."""

from typing import Any

from jaxtyping import Array, Float

from jaxctrl.controllers.online.controller import OnlineController, Optimizer, check_on_outputs
from jaxctrl.controllers.online.design import design_loop
from jaxctrl.core.system import System
from jaxctrl.models.noise import GaussianNoise


class GRC(OnlineController):
    """Online control from noisy outputs: GPC on a filter's estimate and its innovations.

        u_t = -K xhat_t + sum_{i < memory} M[i] e_{t-i} + offset

    The innovation e is the output less the filter's prediction, so the actions do not change it.
    If the output depends on the action through D, `u_t` reads from `e_{t-1}` back. M starts at
    zero, where this is LQG. With K and L zero on a stable plant, e is nature's output, and this is
    the controller of Simchowitz, Singh and Hazan, "Improper Learning for Non-Stochastic Control".

    Args:
        system: the controller's model of the plant, with constant matrices.
        cost: an `OutputCost`. With None, it learns from the output costs that it is charged.
        noise: what the Kalman filter assumes. By default, noise that enters with the actions and
            sensors that are good to a tenth of their signals. Neither need be true.
        L: the filter's gain, in place of `noise`: `xhat_t = predicted + L e_t`.

    The other arguments and the errors are those of `GPC`.
    """

    def __init__(
        self,
        system: System,
        cost: Any = None,
        noise: GaussianNoise | None = None,
        *,
        memory: int = 10,
        K: Any = None,
        L: Any = None,
        optimizer: Optimizer = None,
        features: Any = (),
        offset: bool | None = None,
    ):
        if cost is not None:
            check_on_outputs(cost)
        design = design_loop(system, cost, K, from_outputs=True, noise=noise, L=L)
        super().__init__(design, memory, features, optimizer, offset)

    @property
    def L(self) -> Float[Array, "n p"] | Any:
        """The filter's gain."""
        return self.observer.L
