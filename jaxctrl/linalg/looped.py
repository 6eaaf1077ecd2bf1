"""Factorisations as loops of vector operations, which can be part of one CPU kernel."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxctrl.base.kernels import LANES, on_cpu, put, rowwise
from jaxctrl.base.numerics import ratio
from jaxctrl.base.tracing import precise
from jaxctrl.linalg.dense import Square, unpooled

Rows = Float[Array, "k n"]

# Beyond this size a library's speed outweighs the cost of calling it.
_LARGEST = 128
_FORWARD = {"allow_negative_indices": False}


def gram(rows: Rows) -> Square:
    """`rows' rows`."""
    if rows.shape[1] > _LARGEST:
        return rows.T @ rows
    return rowwise(lambda column: column @ rows, rows.T)


def solve_definite(matrix: Square, ridge: Float[Array, " n"], rows: Rows) -> Rows:
    """`rows (matrix + diag(ridge))^-1`, by Cholesky's method."""
    fixed = jax.lax.stop_gradient(matrix + jnp.diag(ridge))

    def solve(_: object, rows: Rows) -> Rows:
        if len(fixed) > _LARGEST:
            return _by_library((fixed, rows))
        return on_cpu(_by_rows, _by_library, (fixed, rows))

    multiply = precise(lambda rows: rowwise(lambda row: matrix @ row + ridge * row, rows))
    return jax.lax.custom_linear_solve(multiply, rows, precise(solve), symmetric=True)


@unpooled
def _by_library(problem: tuple[Square, Rows]) -> Rows:
    L = jax.lax.linalg.cholesky(problem[0], symmetrize_input=False)
    return jax.scipy.linalg.cho_solve((L, True), problem[1].T).T


def _by_rows(problem: tuple[Square, Rows]) -> Rows:
    matrix, rows = problem
    n, joined = len(matrix), jnp.hstack([matrix, rows.T])
    joined = jnp.pad(joined, [(0, -size % LANES) for size in joined.shape])

    def eliminate(k: Array, upper: Array) -> Array:
        def subtract(group: Array, row: Array) -> Array:
            above = jax.lax.dynamic_slice_in_dim(upper, LANES * group, LANES, **_FORWARD)
            return row - sum(
                weight * line for weight, line in zip(_at(above, k, 1), above, strict=True)
            )

        row = jax.lax.fori_loop(0, (k + LANES - 1) // LANES, subtract, _at(joined, k))
        return put(upper, row * jax.lax.rsqrt(_at(row, k)), k)

    def substitute(i: Array, solved: Rows) -> Rows:
        row = _at(upper, k := n - 1 - i)
        return put(solved, (row[n : n + len(rows)] - solved @ row) / _at(row, k), k, 1)

    upper = jax.lax.fori_loop(0, n, eliminate, jnp.zeros_like(joined))
    solved = jnp.zeros((len(rows), joined.shape[1]), rows.dtype)
    return jax.lax.fori_loop(0, n, substitute, solved)[:, :n]


def _at(array: Array, k: Array, axis: int = 0) -> Array:
    return jax.lax.dynamic_index_in_dim(array, k, axis, keepdims=False, **_FORWARD)


def reflect_into(upper: Float[Array, "r n"], rows: Rows) -> tuple[Float[Array, "r n"], Rows]:
    """Add rows to the first r rows of a QR factor. Also returns what those r columns leave."""

    def reflect(k: Array, pair: tuple[Array, Rows]) -> tuple[Array, Rows]:
        upper, rows = pair
        row, column = _at(upper, k), _at(rows, k, 1)
        length = jnp.sqrt((pivot := _at(row, k)) ** 2 + column @ column)
        head = pivot + jnp.where(pivot < 0, -length, length)
        share = ratio(head * row + column @ rows, length * jnp.abs(head))
        upper = put(upper, row - head * share, k)
        left = rows - column[:, None] * share[None]
        return upper, jnp.where(jnp.arange(len(row))[None] > k, left, 0)

    upper, rows = jax.lax.fori_loop(0, len(upper), reflect, (upper, rows))
    return upper, rows[:, len(upper) :]
