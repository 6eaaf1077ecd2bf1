"""The gradient perturbation controller."""

from typing import Any

from jaxctrl.controllers.online.controller import OnlineController, Optimizer
from jaxctrl.controllers.online.design import design_loop
from jaxctrl.core.system import System


class GPC(OnlineController):
    """Online control under arbitrary disturbances and convex costs.

        u_t = -K x_t + sum_{i < memory} M[i] w_{t-1-i} + offset

    M starts at zero and learns from the gradient of the ideal cost: what step t would have cost
    had the present M been played throughout. From Agarwal, Bullins, Hazan, Kakade and Singh,
    "Online Control with Adversarial Disturbances"; `paper_gpc` is their algorithm to the letter.

    Args:
        system: the controller's linear model of the plant, whose state must be seen. It may vary
            in time, and may be `Saturated`.
        cost: a convex `Cost` or function of (x, u, t). A cost that an adversary or a rig reveals
            takes its place for that step. With None, it learns from the costs that it is charged.
        memory: how many past disturbances the policy reads.
        K: a stabilising gain. By default LQR's, for the cost's weights if it is quadratic and for
            unit weights if not.
        optimizer: an optax transformation, which receives the raw gradient, or a `Learner`. The
            default is a Newton method that needs no tuning, and that falls back toward K if a
            wrong model makes its actions feed on themselves.
        features: what else the policy reads: a `Forecast`, a `Spectral`, or a list of such.
        offset: whether to feed the cost's reference forward and learn a constant action on top,
            which tracking needs. By default it does with the default optimiser, or if the cost
            has a reference or bounds.
        horizon: start the ideal cost's state from zero this many steps ago; the paper takes
            `memory + 1`. By default it covers the closed loop's decay, however slow.

    Raises:
        StabilityError: the plant cannot be stabilised, or K does not stabilise it. Under a
            transformation its actions are NaN instead. A K for a plant that varies is not checked.
    """

    def __init__(
        self,
        system: System,
        cost: Any = None,
        *,
        memory: int = 10,
        K: Any = None,
        optimizer: Optimizer = None,
        features: Any = (),
        offset: bool | None = None,
        horizon: int | None = None,
    ):
        super().__init__(design_loop(system, cost, K), memory, features, optimizer, offset, horizon)
