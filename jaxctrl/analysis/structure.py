"""Poles, and what a plant's inputs reach and its outputs show."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Complex, Float

from jaxctrl.base.checks import as_count
from jaxctrl.base.errors import InputError
from jaxctrl.base.numerics import inverse_root, symmetric
from jaxctrl.base.tracing import compiled, settled
from jaxctrl.linalg.accuracy import Error, accurate
from jaxctrl.linalg.balance import balanced_units
from jaxctrl.linalg.dense import Square, eigenvalues, product
from jaxctrl.linalg.energy import observed_response
from jaxctrl.linalg.lyapunov import checked_lyapunov, explain_divergence, impulse_response
from jaxctrl.models.bilinear_system import BilinearSystem
from jaxctrl.models.linear_system import LinearSystem, as_time_invariant

_TRIALS = 6


def poles(system: LinearSystem) -> Complex[Array, " n"]:
    """The eigenvalues of A, largest in modulus first. It does not run on TPUs."""
    return _poles(as_time_invariant(system).A)


@compiled
def _poles(A: Square) -> Complex[Array, " n"]:
    values = eigenvalues(A)
    return values[jnp.argsort(-jnp.abs(values))]


def markov_parameters(system: LinearSystem, steps: int) -> Float[Array, "steps p m"]:
    """The first `steps` terms of the impulse response `D, C B, C A B, ...`."""
    return _markov_parameters(as_time_invariant(system), as_count(steps, "steps"))


@compiled
def _markov_parameters(system: LinearSystem, steps: int) -> Float[Array, "steps p m"]:
    _, responses = observed_response(system.A, system.B, system.C, steps)
    return jnp.concatenate([system.D[None], responses])[:steps]


def controllability_matrix(system: LinearSystem) -> Float[Array, "n n*m"]:
    """`[B, A B, ..., A^(n-1) B]`. Its rank is lost to rounding early: use `is_controllable`."""
    return _krylov(as_time_invariant(system), dual=False)


def observability_matrix(system: LinearSystem) -> Float[Array, "n*p n"]:
    """`C, C A, ..., C A^(n-1)`, stacked. For its rank, use `is_observable`."""
    return _krylov(as_time_invariant(system), dual=True)


@compiled
def _krylov(system: LinearSystem, dual: bool) -> Array:
    A, B = _pair(system, dual)
    matrix = impulse_response(A, B, len(A)).swapaxes(0, 1).reshape(len(A), -1)
    return matrix.T if dual else matrix


def _pair(system: LinearSystem, dual: bool) -> tuple[Square, Array]:
    """What the outputs show is what the inputs of the dual reach."""
    return (system.A.T, system.C.T) if dual else (system.A, system.B)


@settled
def controllability_gramian(system: LinearSystem, *, steps: int | None = None) -> Square:
    """`sum_k A^k B B' A'^k`, over `steps` terms or all of them.

    Raises:
        StabilityError: the sum is endless and A is not stable. NaN under a transformation.
    """
    return _gramian(as_time_invariant(system), steps, dual=False)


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
    return _gramian(as_time_invariant(system), steps, dual=True)


@compiled
def _sum_along(A: Square, sensors: Float[Array, "T p n"]) -> Square:
    def earlier(total: Square, C: Array) -> tuple[Square, None]:
        return A.T @ total @ A + C.T @ C, None

    return symmetric(
        jax.lax.scan(earlier, jnp.zeros_like(A, sensors.dtype), sensors, reverse=True)[0]
    )


def _gramian(system: LinearSystem, steps: Any, dual: bool) -> Square:
    def explain() -> str:
        if steps is None:
            return explain_divergence(system.A)
        return "The Gramian overflowed, since A is not stable. Pass fewer steps."

    steps = None if steps is None else as_count(steps, "steps")
    return accurate(*_sum_squares(system, steps, dual), explain)


@compiled
def _sum_squares(system: LinearSystem, steps: int | None, dual: bool) -> tuple[Square, Error]:
    A, B = _pair(system, dual)
    first = product(B, B.T)
    if steps is None:
        total, error, _ = checked_lyapunov(A.T, first)
        return symmetric(total), error
    total = jax.lax.fori_loop(0, steps, lambda _, W: product(A, W, A.T) + first, jnp.zeros_like(A))
    return symmetric(total), jax.lax.stop_gradient(0 * total.sum())


def is_controllable(system: LinearSystem) -> Bool[Array, ""]:
    """Whether the inputs reach every direction of the state, by more than rounding could."""
    return _spans(as_time_invariant(system), dual=False)


def is_observable(system: LinearSystem) -> Bool[Array, ""]:
    """Whether the outputs show every direction of the state, by more than rounding could."""
    return _spans(as_time_invariant(system), dual=True)


@compiled
def _spans(system: LinearSystem, dual: bool) -> Bool[Array, ""]:
    """Grow an orthonormal basis from the columns of B and then A times it, the largest first.

    Rounding can grow until it passes for a new direction, so no threshold is safe. But its size
    changes when the data are jostled by a few roundings, and a real direction's does not.
    """
    A, B = jax.lax.stop_gradient(_pair(system, dual))
    n, eps = len(A), jnp.finfo(A.dtype).eps
    if B.shape[1] == 0:
        return jnp.bool_(False)

    def normalised(B: Array) -> Array:
        return B * inverse_root(jnp.sum(B**2, axis=0, keepdims=True))

    # B is made large, so that a state that it drives only weakly is rescaled too.
    units = balanced_units(A, jnp.sum((1e3 * normalised(B)) ** 2, axis=1), jnp.zeros_like(A[0]))
    data = jnp.hstack([A * units[None] / units[:, None], normalised(B / units[:, None])])
    jostles = np.random.default_rng(0).uniform(-eps, eps, (_TRIALS, *data.shape)).astype(A.dtype)
    As, Bs = jnp.split(data[None] + 2 * jostles * data[None], [n], axis=2)
    As *= inverse_root(jnp.sum(As**2, axis=(1, 2), keepdims=True))

    # Vectors are rows from here on, as a product is slow when its left factor is transposed.
    def outside(basis: Square, vectors: Array) -> Array:
        return vectors - product(vectors, basis.T, basis)

    def extend(A: Square, basis: Square, candidates: Array, k: Array, best: Array) -> tuple:
        new = outside(basis, candidates[best, None])
        new *= inverse_root(jnp.sum(new**2))
        basis = basis.at[k].set(new[0])
        # The chosen vector's place passes to its image, so there are never more than m.
        return basis, outside(basis, candidates.at[best].set(product(new, A.T)[0]))

    def grow(k: Array, carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        bases, candidates, real = carry
        sizes = jnp.linalg.norm(candidates, axis=2)
        best = jnp.argmax(sizes.min(axis=0))
        real &= (sizes[:, best].min() > eps) & (sizes[:, best].max() < 1.2 * sizes[:, best].min())
        return *jax.vmap(extend, (0, 0, 0, None, None))(As, bases, candidates, k, best), real

    return jax.lax.fori_loop(0, n, grow, (jnp.zeros_like(As), Bs.mT, jnp.bool_(True)))[2]
