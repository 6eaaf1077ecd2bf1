"""Conversion to and from the models of python-control and SciPy, which are imported on use."""

from typing import Any

import numpy as np

from jaxctrl.base.errors import InputError
from jaxctrl.models.linear_system import LinearSystem, as_time_invariant


def from_statespace(model: Any, *, dt: Any = None) -> LinearSystem:
    """Convert a linear model of python-control or `scipy.signal`, keeping its sample time.

    A continuous model needs `dt`, and is sampled with a zero-order hold. A model whose output is
    exactly its state becomes a plant whose state is seen.
    """
    has_no_basis = hasattr(model, "to_ss") and not hasattr(model, "A")
    try:
        model = model.to_ss() if has_no_basis else model
    except ValueError as error:
        raise InputError(f"model has no state-space form: {error}") from None
    if not all(hasattr(model, name) for name in ("A", "B", "C", "D", "dt")):
        raise InputError(
            f"model must come from python-control or SciPy, but is a {type(model).__name__}."
        )
    shows_state = np.array_equal(model.C, np.eye(len(model.A)))
    matrices = model.A, model.B, None if shows_state else model.C, model.D
    if has_no_basis:
        matrices = *_in_schur_basis(model.A, model.B, model.C), model.D
    # Both libraries write True for a discrete model with no sample time.
    if model.dt is True:
        return LinearSystem(*matrices, dt=dt)
    if model.dt:
        if dt is not None and not np.isclose(dt, model.dt, rtol=1e-6, atol=0):
            raise InputError(f"model is already discrete with dt={model.dt}, but dt is {dt}.")
        return LinearSystem(*matrices, dt=model.dt)
    if dt is None:
        raise InputError(
            "model is in continuous time, and jaxctrl works in discrete time. Discretise it with "
            "from_statespace(model, dt=sample_time)."
        )
    return LinearSystem.from_continuous(*matrices, dt=dt)


def _in_schur_basis(A: np.ndarray, B: np.ndarray, C: np.ndarray) -> tuple[np.ndarray, ...]:
    """The companion form that a transfer function is given loses its poles to rounding."""
    import scipy.linalg

    balanced, scaling = scipy.linalg.matrix_balance(A)
    triangular, rotation = scipy.linalg.schur(balanced)[:2]
    return triangular, rotation.T @ np.linalg.solve(scaling, B), C @ scaling @ rotation


def to_control(system: LinearSystem) -> Any:
    """The same plant as a discrete `control.StateSpace`."""
    import control  # pyright: ignore[reportMissingImports]

    matrices, dt = _exported(system)
    if system.action_dim == 0:
        raise InputError("python-control needs an input. Give the plant a B of zeros.")
    return control.StateSpace(*matrices, dt, remove_useless_states=False)


def to_scipy(system: LinearSystem) -> Any:
    """The same plant as a discrete `scipy.signal.StateSpace`."""
    import scipy.signal

    matrices, dt = _exported(system)
    return scipy.signal.StateSpace(*matrices, dt=dt)


def _exported(system: LinearSystem) -> tuple[list[np.ndarray], float | bool]:
    system = as_time_invariant(system)
    matrices = [np.array(matrix, float) for matrix in (system.A, system.B, system.C, system.D)]
    return matrices, True if system.dt is None else float(system.dt)
