"""Poles, and what a plant's inputs reach and its outputs show."""

from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Complex, Float

from jaxctrl.base.checks import as_count
from jaxctrl.base.errors import InputError
from jaxctrl.base.numerics import inverse_root, symmetric
from jaxctrl.base.tracing import compiled, settled
from jaxctrl.linalg.accuracy import Error, accurate
from jaxctrl.linalg.balance import balanced_units
from jaxctrl.linalg.dense import Square
from jaxctrl.linalg.lyapunov import explain_divergence, impulse_response, lyapunov_with_error
from jaxctrl.models.bilinear_system import BilinearSystem
from jaxctrl.models.linear_system import LinearSystem, as_time_invariant

_TRIALS = 6


def poles(system: LinearSystem) -> Complex[Array, " n"]:
    """The eigenvalues of A, largest in modulus first. It does not run on TPUs."""
    return _poles(as_time_invariant(system).A)


@compiled
def _poles(A: Square) -> Complex[Array, " n"]:
    values = jnp.linalg.eigvals(A)
    return values[jnp.argsort(-jnp.abs(values))]


def markov_parameters(system: LinearSystem, count: int) -> Float[Array, "count p m"]:
    """The impulse response `D, C B, C A B, ...`."""
    return _markov_parameters(as_time_invariant(system), as_count(count, "count"))


@compiled
def _markov_parameters(system: LinearSystem, count: int) -> Float[Array, "count p m"]:
    responses = jnp.einsum("pn,tnm->tpm", system.C, impulse_response(system.A, system.B, count))
    return jnp.concatenate([system.D[None], responses])[:count]


def controllability_matrix(system: LinearSystem) -> Float[Array, "n n*m"]:
    """`[B, A B, ..., A^(n-1) B]`. Its rank is lost to rounding early: use `is_controllable`."""
    return _krylov(as_time_invariant(system).A, system.B)


def observability_matrix(system: LinearSystem) -> Float[Array, "n*p n"]:
    """`C, C A, ..., C A^(n-1)`, stacked. For its rank, use `is_observable`."""
    return _krylov(as_time_invariant(system).A.T, system.C.T).T


@compiled
def _krylov(A: Square, B: Array) -> Array:
    return impulse_response(A, B, len(A)).swapaxes(0, 1).reshape(len(A), -1)


@settled
def controllability_gramian(system: LinearSystem, *, steps: int | None = None) -> Square:
    """`sum_k A^k B B' A'^k`, over `steps` terms or all of them.

    Raises:
        StabilityError: the sum is endless and A is not stable. NaN under a transformation.
    """
    return _gramian(as_time_invariant(system).A, system.B, steps)


@settled
def observability_gramian(
    system: LinearSystem | BilinearSystem, *, steps: int | None = None, inputs: Any = None
) -> Square:
    """`sum_k A'^k C' C A^k`, over `steps` terms or all of them. It fails as the other does.

    For a `BilinearSystem` pass `inputs` instead. Term k then has the C of input k.
    """
    if isinstance(system, BilinearSystem) and steps is None:
        return _sum_along(system.A, system.along(inputs).C)
    if inputs is not None or isinstance(system, BilinearSystem):
        raise InputError("Pass inputs for a BilinearSystem, and steps for a LinearSystem.")
    return _gramian(as_time_invariant(system).A.T, system.C.T, steps)


@compiled
def _sum_along(A: Square, sensors: Float[Array, "T p n"]) -> Square:
    def earlier(total: Square, C: Array) -> tuple[Square, None]:
        return A.T @ total @ A + C.T @ C, None

    return symmetric(
        jax.lax.scan(earlier, jnp.zeros_like(A, sensors.dtype), sensors, reverse=True)[0]
    )


def _gramian(A: Square, B: Array, steps: Any) -> Square:
    steps = None if steps is None else as_count(steps, "steps")
    return accurate(*_sum_squares(A, B, steps), lambda: explain_divergence(A))


@compiled
def _sum_squares(A: Square, B: Array, steps: int | None) -> tuple[Square, Error]:
    if steps is None:
        total, error = lyapunov_with_error(A.T, B @ B.T)
        return symmetric(total), error
    total = jax.lax.fori_loop(0, steps, lambda _, W: A @ W @ A.T + B @ B.T, jnp.zeros_like(A))
    return symmetric(total), jax.lax.stop_gradient(0 * total.sum())


def is_controllable(system: LinearSystem) -> Bool[Array, ""]:
    """Whether the inputs reach every direction of the state, by more than rounding could."""
    return _spans(as_time_invariant(system).A, system.B)


def is_observable(system: LinearSystem) -> Bool[Array, ""]:
    """Whether the outputs show every direction of the state, by more than rounding could."""
    return _spans(as_time_invariant(system).A.T, system.C.T)


@compiled
def _spans(A: Square, B: Array) -> Bool[Array, ""]:
    """Grow an orthonormal basis from the columns of B and then A times it, the largest first.

    Rounding can grow until it passes for a new direction, so no threshold is safe. But its size
    changes when the data are jostled by a few roundings, and a real direction's does not.
    """
    A, B = jax.lax.stop_gradient((A, B))
    n, eps = len(A), jnp.finfo(A.dtype).eps
    if B.shape[1] == 0:
        return jnp.bool_(False)

    def normalised(B: Array) -> Array:
        return B * inverse_root(jnp.sum(B**2, axis=0, keepdims=True))

    # B is made large, so that a state that it drives only weakly is rescaled too.
    units = balanced_units(A, jnp.sum((1e3 * normalised(B)) ** 2, axis=1), jnp.zeros_like(A[0]))
    data = jnp.hstack([A * units[None] / units[:, None], normalised(B / units[:, None])])
    jostles = jax.random.uniform(jax.random.key(0), (_TRIALS, *data.shape), A.dtype, -eps, eps)
    As, Bs = jnp.split(data[None] + 2 * jostles * data[None], [n], axis=2)

    def extend(A: Square, basis: Square, candidates: Array, k: Array, best: Array) -> tuple:
        new = candidates[:, best] - basis @ (candidates[:, best] @ basis)
        new *= inverse_root(new @ new)
        basis = basis.at[:, k].set(new)
        # The chosen column's place passes to its image, so there are never more than m.
        candidates = candidates.at[:, best].set(A @ new * inverse_root(jnp.sum(A**2)))
        return basis, candidates - basis @ (basis.T @ candidates)

    def grow(k: Array, carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        bases, candidates, real = carry
        sizes = jnp.linalg.norm(candidates, axis=1)
        best = jnp.argmax(sizes.min(axis=0))
        real &= (sizes[:, best].min() > eps) & (sizes[:, best].max() < 1.2 * sizes[:, best].min())
        return *jax.vmap(extend, (0, 0, 0, None, None))(As, bases, candidates, k, best), real

    return jax.lax.fori_loop(0, n, grow, (jnp.zeros_like(As), Bs, jnp.bool_(True)))[2]
