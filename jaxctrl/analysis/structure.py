"""Poles, and what a plant's inputs reach and its outputs show."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Complex, Float, Int

from jaxctrl.base.checks import as_count
from jaxctrl.base.errors import InputError
from jaxctrl.base.kernels import hot_loop, put
from jaxctrl.base.numerics import inverse_root, normalised, symmetric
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
    """Whether each new direction of the staircase is real.

    Rounding can grow until it passes for a new direction, so no threshold is safe. But its size
    changes when the data are jostled by a few roundings, and a real direction's does not. Most
    plants need no such trials, since one far harder jostle leaves all their sizes as they were.
    """
    A, B = jax.lax.stop_gradient(_pair(system, dual))
    n, eps = len(A), jnp.finfo(A.dtype).eps
    if B.shape[1] == 0:
        return jnp.bool_(False)

    # B is made large, so that a state that it drives only weakly is rescaled too.
    units = balanced_units(A, jnp.sum((1e3 * normalised(B, 0)) ** 2, axis=1), jnp.zeros_like(A[0]))
    A = A * units[None] / units[:, None]
    data = jnp.hstack([normalised(A), normalised(B / units[:, None], 0)]).T
    jostles = np.random.default_rng(0).uniform(-2, 2, (_TRIALS + 1, *data.shape)).astype(A.dtype)
    hard = eps**0.5
    jostles *= np.array([eps, hard] + [eps] * (_TRIALS - 1))[:, None, None]

    def agree(sizes: Float[Array, "trials n"], least: Any) -> Bool[Array, ""]:
        return jnp.all((sizes.min(axis=0) > least) & (sizes.max(axis=0) < 1.2 * sizes.min(axis=0)))

    def is_clear(sizes: Array) -> Bool[Array, ""]:
        return agree(sizes[:2], hard)

    def trial(carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        count, sizes, order = carry
        order, found = _staircase(data + jnp.asarray(jostles)[count] * data, order)
        return count + 1, put(sizes, found, count), order

    start = jnp.int32(0), jnp.zeros((len(jostles), n), A.dtype), jnp.full(n, -1, jnp.int32)
    _, sizes, _ = hot_loop(
        lambda: jax.lax.while_loop(lambda x: (x[0] <= _TRIALS) & ~is_clear(x[1]), trial, start)
    )
    return is_clear(sizes) | agree(jnp.vstack([sizes[:1], sizes[2:]]), eps)


def _staircase(data: Float[Array, "n+m n"], order: Int[Array, " n"]) -> tuple[Array, Array]:
    """Grow an orthonormal basis from the columns of B and then A times it. `data` is `[A B]'`.

    It gives the candidate taken at each step and its size. That is the largest, unless `order`
    names one.
    """
    n = data.shape[1]
    images, first = jnp.split(data, [n])

    def grow(carry: tuple[Square, Array], step: tuple[Array, Array]) -> tuple[tuple, tuple]:
        (basis, candidates), (k, named) = carry, step
        squares = jnp.sum(candidates**2, axis=1)
        best = jnp.where(named < 0, jnp.argmax(squares).astype(named.dtype), named)
        new = candidates[best] - basis @ candidates[best] @ basis
        new *= inverse_root(new @ new)
        basis, image = put(basis, new, k), new @ images
        # The chosen vector's place passes to its image, so there are never more than m.
        candidates -= jnp.outer(candidates @ new, new)
        candidates = put(candidates, image - basis @ image @ basis, best)
        return (basis, candidates), (best, jnp.sqrt(squares[best]))

    return jax.lax.scan(grow, (jnp.zeros_like(images), first), (jnp.arange(n), order))[1]
