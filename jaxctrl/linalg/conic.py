"""Convex programs on the host, for Clarabel.

An affine expression is an array whose first axis holds its constant term and then its slope in
each unknown. NumPy's batched products build these in a small part of a modelling language's time.
"""

import importlib
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float

Affine = Float[np.ndarray, "1+unknowns ..."]


class Solution(NamedTuple):
    """The solver's last point, which the caller must check, and its verdict."""

    unknowns: Float[np.ndarray, " unknowns"]
    status: str

    def value(self, expression: Affine) -> np.ndarray:
        return np.tensordot(np.append(1, self.unknowns), expression, 1)


def unknowns(*shapes: int | tuple[int, int]) -> list[Affine]:
    """The constant one, and a matrix for each shape. A single size makes a symmetric one."""
    places, count = [np.zeros((1, 1), int)], 1
    for shape in shapes:
        if isinstance(shape, int):
            high, low = (f.outer(*[np.arange(shape)] * 2) for f in (np.maximum, np.minimum))
            places.append(count + high * (high + 1) // 2 + low)
        else:
            places.append(count + np.arange(np.prod(shape)).reshape(shape))
        count = places[-1].max() + 1
    return [1.0 * np.equal.outer(np.arange(count), place) for place in places]


def minimise_conic(
    objective: Affine,
    *,
    nonnegative: int = 0,
    zero: Sequence[Affine] = (),
    second_order: Sequence[Affine] = (),
    semidefinite: Sequence[Affine] = (),
    tolerance: float = 1e-8,
) -> Solution:
    """Minimise over the unknowns, of which so many at the front are not negative.

    Args:
        zero: vectors that must vanish.
        second_order: vectors whose first entry must be at least the length of the rest.
        semidefinite: symmetric matrices that must be so.
    """
    try:
        clarabel: Any = importlib.import_module("clarabel")  # it has no type stubs
    except ImportError as error:
        raise ImportError("This solves a convex program: install jaxctrl[convex].") from error
    import scipy.sparse  # here, as it is slow to import

    count = len(objective) - 1
    parts = [scipy.sparse.eye_array(nonnegative, count + 1, k=1)]
    parts += [x.T for x in (*zero, *second_order, *map(_packed, semidefinite))]
    rows: Any = scipy.sparse.vstack([scipy.sparse.coo_array(part) for part in parts], "csc")
    cones = [clarabel.NonnegativeConeT(nonnegative)]
    cones += [clarabel.ZeroConeT(x.shape[1]) for x in zero]
    cones += [clarabel.SecondOrderConeT(x.shape[1]) for x in second_order]
    cones += [clarabel.PSDTriangleConeT(x.shape[1]) for x in semidefinite]
    settings = clarabel.DefaultSettings()
    settings.verbose = False
    settings.tol_gap_abs = settings.tol_gap_rel = settings.tol_feas = tolerance
    flat, constants = scipy.sparse.csc_array((count, count)), rows[:, :1].toarray().ravel()
    solver = clarabel.DefaultSolver(flat, objective[1:], -rows[:, 1:], constants, cones, settings)
    found = solver.solve()
    return Solution(np.array(found.x), str(found.status))


def _packed(matrix: Affine) -> Affine:
    """A triangle, scaled to have the matrix's norm."""
    row, column = np.tril_indices(matrix.shape[1])
    return matrix[:, row, column] * np.where(row == column, 1, 2**0.5)
