"""Lower a model's errors by Levenberg and Marquardt's method, keeping its predictor stable."""

from collections.abc import Collection
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, Bool, Float

from jaxctrl.base.numerics import inverse_root, ratio
from jaxctrl.base.tracing import choose
from jaxctrl.core.cost import Scalar
from jaxctrl.identification.layout import Blocks
from jaxctrl.identification.predictor import Fit, Normal, Predictor, Trace, normal_equations, trace
from jaxctrl.linalg.dense import Square, cholesky, diagonal
from jaxctrl.linalg.least_squares import scaled_whitener
from jaxctrl.linalg.lyapunov import is_safely_stable, lyapunov

_FIRST_DAMPING, _MOST_DAMPING = 1e-3, 1e3
# A step that lowers the error by a smaller share than this is the last.
_NEGLIGIBLE = 3e-4
# The share of its distance from instability that the predictor may give up in one step.
_APPROACH = 0.7


def freedom(model: Predictor, names: Collection[str]) -> Bool[np.ndarray, " size+1"]:
    """Which entries of the model may move, and last whether the "initial_states" may."""
    parts = [np.full(value.size, name in names) for name, value in model._asdict().items()]
    return np.append(np.concatenate(parts), "initial_states" in names)


class Aim(NamedTuple):
    """What to fit. All are values, so that every stage of a search shares one compilation."""

    free: Bool[Any, " size+1"]  # from `freedom`
    simulates: Bool[Any, ""]  # whether K is held at zero
    memory: Float[Any, ""]  # the slowest mode's longest time constant, in lengths of the record


class Refined(NamedTuple):
    fit: Fit
    error: Scalar  # a variance; infinite if the fit is unusable


class _Point(NamedTuple):
    fit: Fit
    error: Scalar
    along: Trace
    whitener: Square


def error_covariance(errors: Float[Array, "blocks steps p"], blocks: Blocks) -> Square:
    """Never singular: data in standard units are not known to better than rounding."""
    rows = errors.reshape(-1, errors.shape[-1])
    rows *= inverse_root(blocks.seen.sum(axis=(0, 1)).astype(rows.dtype))[None]
    covariance, eps = rows.T @ rows, jnp.finfo(rows.dtype).eps
    return covariance + jnp.diag(64 * eps * diagonal(covariance) + eps**2)


def _evaluate(fit: Fit, blocks: Blocks, simulates: Array) -> _Point:
    """A simulation weighs all outputs alike. A predictor weighs them as its likelihood does."""
    errors = (along := trace(fit, blocks)).errors
    covariance = error_covariance(errors, blocks)
    counts = blocks.seen.sum(axis=(0, 1)).astype(errors.dtype)
    root, whitener = cholesky(covariance)
    error, whitener = choose(
        simulates,
        (diagonal(covariance).mean(), jnp.diag(inverse_root(counts))),
        (jnp.exp(2 * jnp.log(diagonal(root)).mean()), whitener),
    )
    return _Point(fit, jnp.where(jnp.isnan(error), jnp.inf, error), along, whitener)


def _wall(model: Predictor, longest: Scalar) -> tuple[Float[Array, " size"], Scalar]:
    """A step `s` with `slope @ s <= room` keeps the slowest mode's memory below `longest` steps."""
    F = model.loop
    identity = jnp.eye(len(F), dtype=F.dtype)
    ahead, behind = jax.vmap(lyapunov, (0, None))(jnp.stack([F, F.T]), identity)
    # The gradient of the log of the Gramian's trace, which grows without bound near instability.
    push = jnp.nan_to_num(2 * ahead @ F @ behind / jnp.trace(ahead))
    memory = jnp.sum(push * F)
    slope = ravel_pytree(jax.grad(lambda model: jnp.sum(push * model.loop))(model))[0]
    return slope, _APPROACH * jnp.maximum(1 - memory / longest, 0)


def _step(fit: Fit, normal: Normal, free: Array, damping: Scalar, wall: tuple) -> Fit:
    """The damped Gauss-Newton step, with the initial states eliminated."""
    n = fit.initial_states.shape[1]

    def damped_root(gram: Square, sizes: Array, free: Array) -> Square:
        return scaled_whitener(gram, jnp.where(free, inverse_root(sizes), 0), damping)

    own = normal.own[..., :n]
    roots = jax.vmap(lambda gram: damped_root(gram, diagonal(gram), free[-1]))(own)
    coupling = roots @ normal.own[..., n:]
    reduced = normal.shared - jnp.einsum("eni,enj->ij", coupling, coupling)
    root = damped_root(reduced[:-1, :-1], diagonal(normal.shared)[:-1], free[:-1])
    move, across = -root @ reduced[:-1, -1], root @ wall[0]
    move = (move - across * ratio(jnp.maximum(across @ move - wall[1], 0), across @ across)) @ root
    point, rebuild = ravel_pytree(fit.model)
    shifts = jnp.einsum("en,enk->ek", coupling @ jnp.append(move, 1), roots)
    return Fit(rebuild(point + move), fit.initial_states - shifts)


def refine(fit: Fit, blocks: Blocks, aim: Aim, iterations: Array, linear: Array) -> Refined:
    """Take at most so many steps. If the errors are `linear` in what moves, go all the way."""
    (free, simulates, memory), dtype = aim, blocks.inputs.dtype
    least, steps = 8 * jnp.finfo(dtype).eps, blocks.seen.size // blocks.seen.shape[-1]

    def iterate(carry: tuple) -> tuple:
        count, here, damping, _ = carry
        normal = normal_equations(here.fit, blocks, here.along, here.whitener)
        wall = _wall(here.fit.model, memory * steps)

        def attempt(carry: tuple[_Point, Scalar]) -> tuple[_Point, Scalar]:
            there = _evaluate(_step(here.fit, normal, free, carry[1], wall), blocks, simulates)
            allowed = linear | is_safely_stable(there.fit.model.loop)
            return there._replace(error=jnp.where(allowed, there.error, jnp.inf)), 4 * carry[1]

        # After a step that is worse by no more than rounding, a shorter one has nothing to gain.
        there, damping = jax.lax.while_loop(
            lambda carry: (carry[0].error > (1 + least) * here.error) & (carry[1] < _MOST_DAMPING),
            attempt,
            (here._replace(error=jnp.full_like(here.error, jnp.inf)), damping),
        )
        better = there.error < here.error
        slight = (there.error > (1 - _NEGLIGIBLE) * here.error) & (damping < _FIRST_DAMPING)
        here = choose(better, there, here)
        return count + 1, here, jnp.maximum(damping / 20, least), better & ~slight

    start = _evaluate(fit, blocks, simulates)
    damping = jnp.where(linear, least, _FIRST_DAMPING).astype(dtype)
    _, end, _, _ = jax.lax.while_loop(
        lambda carry: (carry[0] < iterations) & carry[3],
        iterate,
        (0, start, damping, jnp.isfinite(start.error)),
    )
    return Refined(end.fit, end.error)
