"""Products, solves and factorisations, in the forms that XLA runs best."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxctrl.base.batching import in_turn_on_cpu
from jaxctrl.base.shortcuts import differentiable
from jaxctrl.base.tracing import precise

Square = Float[Array, "n n"]

# Up to these sizes a library call is all overhead, so the arithmetic is spelled out.
FEW_TERMS, _SMALL_PRODUCT = 7, 2**13
_UNROLLED_FACTOR, _SMALL_FACTOR = 4, 12


def product(*factors: Float[Array, "_ _"], most_terms: int = FEW_TERMS) -> Float[Array, "_ _"]:
    """The matrix product, taken from the left. Sums of up to `most_terms` are spelled out."""
    left, *rest = factors
    for right in rest:
        if _is_tiny(left, right, most_terms):
            first, *terms = (left[:, k, None] * right[None, k] for k in range(len(right)))
            left = sum(terms, first)
        else:
            left = left @ right
    return left


def sum_of_products(*pairs: tuple[Array, Array], most_terms: int) -> Float[Array, "_ _"]:
    """`a b + c d + ...`. If one of them needs a library call, that call takes the rest along."""
    if all(_is_tiny(*pair, most_terms) for pair in pairs):
        first, *rest = (product(*pair, most_terms=most_terms) for pair in pairs)
        return sum(rest, first)
    lefts, rights = zip(*pairs, strict=True)
    return jnp.hstack(lefts) @ jnp.vstack(rights)


def _is_tiny(left: Array, right: Array, most_terms: int) -> bool:
    return 0 < len(right) <= most_terms and left.size * right.shape[1] <= _SMALL_PRODUCT


def diagonal(matrix: Square) -> Float[Array, " n"]:
    """A strided slice, which fuses with its neighbours where `jnp.diag`'s gather does not."""
    return jax.lax.slice(matrix.ravel(), (0,), (matrix.size,), (len(matrix) + 1,))


def unpooled(factorise: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """Factor a batch one matrix at a time on the CPUs of older JAX. It has no derivatives.

    There a batched LAPACK call waits on the thread pool from inside it, so that as many such calls
    at once as there are cores wait for ever.
    """
    return factorise if jax.__version_info__ >= (0, 12) else in_turn_on_cpu(factorise)


def solve(matrix: Square, rhs: Float[Array, "n k"]) -> Float[Array, "n k"]:
    """`matrix^-1 rhs`. Products are so much faster than substitution that it forms the inverse."""
    return product(inverse(matrix), rhs)


def substitute(matrix: Square, rhs: Float[Array, "n k"]) -> Float[Array, "n k"]:
    """`solve`, for so few columns that a large inverse would not pay."""
    return solve(matrix, rhs) if len(matrix) <= _SMALL_FACTOR else _lapack_substitute((matrix, rhs))


@jax.custom_jvp
def inverse(matrix: Square) -> Square:
    """The inverse, with partial pivoting. Not finite if the matrix is singular."""
    n, index = len(matrix), jnp.arange(len(matrix))
    if n > _SMALL_FACTOR:
        return _lapack_inverse(matrix)

    # Gauss-Jordan elimination in place. Rows stay where they are until the end.
    def eliminate(k: Array, carry: tuple[Square, Array]) -> tuple[Square, Array]:
        matrix, turns = carry
        column = matrix[:, k]
        pivot = jnp.argmax(jnp.where(turns < n, -1, jnp.abs(column)))
        row = jnp.where(index == k, 1, matrix[pivot]) / column[pivot]
        others = jnp.where((index == k)[None], 0, matrix) - jnp.outer(column, row)
        chosen = index == pivot
        return jnp.where(chosen[:, None], row[None], others), jnp.where(chosen, k, turns)

    if n <= 1:
        return 1 / matrix
    matrix, turns = jax.lax.fori_loop(0, n, eliminate, (matrix, jnp.full(n, n)))
    order = (index[:, None] == turns[None]).astype(matrix.dtype)
    return product(order, matrix, order)


_lapack_inverse = unpooled(jnp.linalg.inv)


@inverse.defjvp
@precise
def _(primals: tuple[Square], tangents: tuple[Square]) -> tuple[Square, Square]:
    result = inverse(*primals)
    return result, -product(result, *tangents, result)


@jax.custom_jvp
def cholesky(matrix: Square) -> tuple[Square, Square]:
    """The lower triangular L with `L L' = matrix`, and its inverse. NaN unless that is definite."""
    n, index = len(matrix), jnp.arange(len(matrix))[:, None]
    if n > _SMALL_FACTOR:
        return _lapack_cholesky(matrix)

    def eliminate(k: Array, rows: Array) -> Array:
        row = rows[k][None] / jnp.sqrt(rows[k, k])
        return jnp.where(index == k, row, rows - jnp.where(index > k, row.T[:n], 0) * row)

    start = jnp.hstack([matrix, jnp.eye(n, dtype=matrix.dtype)])
    rows = jax.lax.fori_loop(0, n, eliminate, start, unroll=n <= _UNROLLED_FACTOR)
    return jnp.tril(rows[:, :n].T), rows[:, n:]


@unpooled
def _lapack_cholesky(matrix: Square) -> tuple[Square, Square]:
    L = jax.lax.linalg.cholesky(matrix, symmetrize_input=False)
    return L, jax.scipy.linalg.solve_triangular(L, jnp.eye(len(L), dtype=L.dtype), lower=True)


@cholesky.defjvp
@precise
def _(primals: tuple[Square], tangents: tuple[Square]) -> tuple[Any, Any]:
    L, W = cholesky(*primals)
    turn = cholesky_turn(W, *tangents)
    return (L, W), (product(L, turn), -product(turn, W))


def cholesky_turn(W: Square, change: Square) -> Square:
    """`L^-1 dL` when `L L'` moves by `change`, where W is `L^-1`."""
    whitened = product(W, change + change.T, W.T) / 4
    return jnp.tril(whitened) + jnp.tril(whitened, -1)


def _thin_svd(matrix: Float[Array, "r c"]) -> tuple[Array, Array, Array]:
    """U, the singular values and V', no wider than they need be."""
    U, values, Vt = jnp.linalg.svd(matrix, full_matrices=False)
    return U, values, Vt


_lapack_substitute = differentiable(unpooled, lambda problem: jnp.linalg.solve(*problem))
eigenvalues = differentiable(unpooled, lambda matrix: jnp.linalg.eigvals(matrix))
svd = differentiable(unpooled, _thin_svd)
singular_values = differentiable(unpooled, jnp.linalg.svdvals)
pseudo_inverse = differentiable(unpooled, lambda matrix: jnp.linalg.pinv(matrix))
