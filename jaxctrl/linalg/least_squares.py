"""Least squares on a design that is made a block of rows at a time, and never held whole."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from jaxctrl.base.batching import in_any_run
from jaxctrl.base.numerics import RunningSum, inverse_root
from jaxctrl.linalg.dense import Square, cholesky, diagonal, singular_values

_BLOCK_ENTRIES = 2**17
# What the shift of the normal equations may cost, before a round of refinement squares it.
_LOSS = 3e-3


class Block(NamedTuple):
    """Some rows, transposed. The regressors are each factor times each signal."""

    factors: Float[Array, "k size"]
    signals: Float[Array, "d/k size"]
    targets: Float[Array, "q size"]

    def regressors(self) -> Float[Array, "d size"]:
        return _pairs(self.factors, self.signals)


def _pairs(left: Float[Array, "i size"], right: Float[Array, "j size"]) -> Float[Array, "i*j size"]:
    return (left[:, None] * right[None]).reshape(-1, left.shape[1])


# Makes so many rows from a given one on. Those past the end are zero.
Rows = Callable[[Array, int], Block]


def window(series: Array, start: Array, size: int) -> Array:
    """So many rows of a series from `start` on, transposed. Those past its end are zero."""
    if size >= len(series):  # it is the only block
        return jnp.pad(series.T, [(0, 0)] * (series.ndim - 1) + [(0, size - len(series))])
    return series.at[start + jnp.arange(size)].get(mode="fill", fill_value=0).T


class Regression(NamedTuple):
    """The solution of `targets = coefficients @ regressors`.

    Attributes:
        errors: each coefficient's standard error. It allows noise whose size varies with the
            regressors, and that is correlated over much less than a stretch.
        root: W with `W'W` the inverse of the regressors' Gram matrix.
        independence: about the least share of a regressor that the others do not explain.
    """

    coefficients: Float[Array, "q d"]
    errors: Float[Array, "q d"]
    root: Float[Array, "_ d"]
    residual_covariance: Float[Array, "q q"]
    independence: Float[Array, ""]


def scaled_whitener(gram: Square, unit: Float[Array, " d"], ridge: Any) -> Square:
    """W with `W'W` the inverse of `gram`, after `ridge` is added to it in these units.

    A regressor whose unit is zero is left out.
    """
    scaled = unit[:, None] * gram * unit[None] + jnp.diag(jnp.where(unit > 0, ridge, 1))
    return cholesky(scaled)[1] * unit[None]


def regress(rows: Rows, length: int, count: Any, stretches: int = 1) -> Regression:
    """Solve over `length` rows, of which `count` are not zero. Derivatives are exact.

    The normal equations square the condition number. Where that costs too much, they are formed
    again from the regressors that the first attempt whitens. The error bars compare at least
    `stretches` parts of the record, so they mean nothing unless those are many.
    """
    factors, signals, targets = jax.eval_shape(lambda: rows(jnp.int32(0), 1))
    d, q, dtype = len(factors) * len(signals), len(targets), targets.dtype
    blocks = -(-length // max(_BLOCK_ENTRIES // d, d))
    stretches = min(-(-stretches // blocks), length)
    size = -(-length // (blocks * stretches)) * stretches

    def total(term: Callable[[Block], tuple]) -> tuple:
        """The sum over blocks, which keeps neither their rounding nor, in reverse, their rows."""
        if blocks == 1:
            return term(rows(jnp.int32(0), size))

        @jax.checkpoint
        def terms(start: Array) -> tuple:
            return term(rows(start, size))

        def add(sums: list[RunningSum], start: Array) -> tuple[Any, None]:
            return [sum.add(x) for sum, x in zip(sums, terms(start), strict=True)], None

        zeros = [RunningSum.zeros(x.shape, dtype) for x in jax.eval_shape(terms, jnp.int32(0))]
        starts = size * jnp.arange(blocks, dtype=jnp.int32)
        return tuple(sum.total for sum in jax.lax.scan(add, zeros, starts)[0])

    def products(z: Array, y: Array) -> tuple[Square, Array]:
        return z @ z.T, y @ z.T

    gram, moment = total(lambda block: products(block.regressors(), block.targets))
    unit = jax.lax.stop_gradient(inverse_root(diagonal(gram)))
    shift = (d + 16) * jnp.finfo(dtype).eps
    rough = scaled_whitener(gram, unit, shift)

    def again() -> tuple[Square, Array]:
        fixed = jax.lax.stop_gradient(rough)
        gram, moment = total(lambda block: products(fixed @ block.regressors(), block.targets))
        root = cholesky(gram)[1]
        return root @ fixed, moment @ root.T @ root @ fixed

    # The sum bounds the largest eigenvalue of the inverse; the rest add about one each.
    looseness = jnp.sum(rough**2 * diagonal(gram)[None]) - d + 1
    root, first = jax.lax.cond(
        in_any_run(shift * looseness > _LOSS), again, lambda: (rough, moment @ rough.T @ rough)
    )

    def leftovers(block: Block) -> tuple[Array, Array, Array]:
        terms = (first.reshape(-1, len(signals)) @ block.signals).reshape(q, -1, size)
        residuals = block.targets - sum(
            terms[:, k] * block.factors[k, None] for k in range(len(factors))
        )
        weights = _pairs(residuals, block.factors)
        parts = (x.reshape(len(x), stretches, -1) for x in (weights, block.signals))
        pulls = jnp.einsum("igt,jgt->gij", *parts).reshape(-1, d) @ root.T @ root
        pulls = pulls.reshape(stretches, q, d)
        return pulls.sum(axis=0), jnp.sum(pulls**2, axis=0), residuals @ residuals.T

    correction, spread, squares = total(leftovers)
    spare = jnp.maximum(count - d, 1).astype(dtype)
    variances = spread * (1 + d / spare)
    errors = jnp.where(count > d, variances * inverse_root(variances), jnp.inf)
    independence = jax.lax.rsqrt(jnp.max(jnp.sum(root**2, axis=0) * diagonal(gram)))
    independence = jnp.where((unit > 0).all(), independence, 0)
    return Regression(first + correction, errors, root, squares / spare, independence)


def least_norm(rows: Rows, length: int) -> Regression:
    """The smallest of the solutions, whatever the design's rank. It holds the design whole.

    The errors are infinite: what the data leave open has no error bar.
    """
    block = rows(jnp.int32(0), length)
    z, y = block.regressors(), block.targets
    root = jnp.linalg.pinv(z, rtol=max(z.shape) * jnp.finfo(z.dtype).eps)
    coefficients = y @ root
    residuals = y - coefficients @ z
    errors = jnp.full_like(coefficients, jnp.inf)
    return Regression(coefficients, errors, root, residuals @ residuals.T, jnp.ones((), z.dtype))


def least_singular_value(root: Float[Array, "*batch k d"]) -> Float[Array, "*batch"]:
    """The design's smallest singular value that is not zero, from a regression's root."""
    return 1 / jnp.vectorize(singular_values, signature="(k,d)->(r)")(root)[..., 0]


def is_determined(independence: Float[Array, ""]) -> Bool[Array, ""]:
    """Whether a regressor with this share of its own can be told from the others' rounding."""
    return independence > jnp.finfo(independence.dtype).eps ** 0.65
