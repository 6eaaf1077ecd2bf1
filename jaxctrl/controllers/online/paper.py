"""The paper's Algorithm 1, with the constants of its proof."""

import math
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxctrl.base.batching import when
from jaxctrl.base.checks import as_count, as_positive
from jaxctrl.base.errors import InputError, checked, is_traced
from jaxctrl.base.tracing import settled
from jaxctrl.controllers.online.descent import ProjectedDescent
from jaxctrl.controllers.online.design import design_loop
from jaxctrl.controllers.online.features import History, Policy
from jaxctrl.controllers.online.gpc import GPC
from jaxctrl.linalg.certificate import StrongStability, strong_stability
from jaxctrl.linalg.projection import clip_singular_values
from jaxctrl.models.linear_system import LinearSystem, as_time_invariant

# The ideal cost keeps about H^2 n numbers, and reads them all at every step.
_MOST_ENTRIES = 2**26


class SpectralBalls(eqx.Module):
    """Projects a policy so that each `M[i]` has spectral norm at most `radii[i]`."""

    history: History
    radii: Float[Array, " H"]

    def __call__(self, policy: Policy) -> Policy:
        M, *others = self.history.blocks(policy)
        radii = self.radii[:, None, None]
        units = jnp.maximum(radii, jnp.finfo(M.dtype).tiny ** 0.5)  # a far radius can underflow
        scaled = M / units
        # The Frobenius norm bounds the spectral one, and needs no SVD.
        may_stray = jnp.any(jnp.sum(scaled**2, axis=(1, 2)) > 1)
        clipped = when(may_stray, lambda: jax.vmap(clip_singular_values)(scaled), scaled)
        return self.history.join(radii * clipped, *others)


@settled
def paper_gpc(
    system: LinearSystem,
    cost: Any,
    *,
    steps: int,
    disturbance_bound: Any = None,
    gradient_bound: Any = None,
    step_size: Any = None,
    K: Any = None,
    memory: int | None = None,
) -> GPC:
    """The paper's Algorithm 1, whose regret grows as `sqrt(T) log T`.

    With `(kappa, gamma) = strong_stability(A, B, K)`, the memory is
    `H = ceil(log(kappa^2 T) / gamma)`, the ideal cost runs H + 1 transitions from zero, and each
    gradient step is projected onto `|M[i]| <= 2 kappa^3 (1 - gamma)^i`. The proof's step size is
    far too cautious for use; `GPC` is the practical form.

    Args:
        system: the controller's model of the plant.
        cost: as for `GPC`.
        steps: the length T of the run.
        disturbance_bound: W, with `|w_t| <= W`.
        gradient_bound: G, with the cost's gradients at most `G D` while `|x|, |u| <= D`.
        step_size: replaces the proof's, and the two bounds with it.
        K: a stabilising gain; by default as for `GPC`.
        memory: replaces H. It must be given when the plant or K is traced, since it sets shapes.
    """
    steps = as_count(steps, "steps", least=1)
    K = design_loop(as_time_invariant(system), cost, K).model.K
    certificate = strong_stability(system.A, system.B, K)
    kappa, gamma = certificate.kappa, certificate.gamma
    if memory is None:
        if is_traced(certificate):
            raise InputError("H sets shapes and cannot come from a traced plant or K: pass memory.")
        memory = max(1, math.ceil(math.log(float(kappa) ** 2 * steps) / float(gamma)))
    H = as_count(memory, "memory", least=1)
    if H**2 * system.state_dim > _MOST_ENTRIES:
        raise InputError(
            f"A memory of {H} steps is too long to run. Pass a faster K or a shorter memory, "
            "or use GPC."
        )
    radii = 2 * kappa**3 * (1 - gamma) ** jnp.arange(H, dtype=gamma.dtype)
    if step_size is None:
        if disturbance_bound is None or gradient_bound is None:
            raise InputError("Pass disturbance_bound and gradient_bound, or else step_size.")
        W = as_positive(disturbance_bound, "disturbance_bound")
        G = as_positive(gradient_bound, "gradient_bound")
        step_size = _unit_step_size(system, certificate, H) / (G * W**2 * math.sqrt(steps))
    learner = ProjectedDescent(step_size, SpectralBalls(History(system.state_dim, H, False), radii))
    return GPC(system, cost, memory=H, K=K, optimizer=learner, offset=False, horizon=H + 1)


def _unit_step_size(system: LinearSystem, certificate: StrongStability, H: int) -> Float[Array, ""]:
    """Theorem 4.6's step size for `G = W = T = 1`, with the bounds of Lemmas 5.5 to 5.7."""
    kappa, gamma, d = certificate.kappa, certificate.gamma, max(system.B.shape)
    kappa_B, tau = jnp.linalg.svdvals(system.B)[0], 2 * kappa**3
    contraction = 1 - kappa**2 * (1 - gamma) ** (H + 1)
    error = InputError(f"The proof needs a memory longer than {H}. Raise it, or pass step_size.")
    contraction = checked(contraction, contraction > 0, error)
    state_bound = kappa**3 * (1 + H * kappa_B * tau) / (gamma * contraction) + tau / gamma
    lipschitz = 2 * kappa_B * kappa**3
    gradient = H * d * (lipschitz / gamma + H)
    diameter = 2 * tau * math.sqrt(d) / gamma
    return diameter / state_bound / jnp.sqrt(gradient) / jnp.sqrt(gradient + lipschitz * H**2)
