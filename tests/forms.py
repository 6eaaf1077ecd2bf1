"""Feed a function the forms in which users really pass arrays."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd

import jaxctrl as jc


def equal_forms(array):
    """The same numbers in the same shape. Each must give the same answer."""
    yield "a list", array.tolist()
    yield "float64", array.astype(np.float64)
    yield "a JAX array", jnp.asarray(array)
    yield "a read-only view", np.broadcast_to(np.array(array, order="F"), array.shape)
    if (array == array.round()).all():
        yield "integers", array.astype(int)
    if array.ndim in (1, 2):
        frame = pd.Series if array.ndim == 1 else pd.DataFrame
        yield "pandas", frame(array, index=np.arange(len(array)) + 7)


def bent_forms(array):
    """The same numbers in another shape. Each must give the same answer, or be refused."""
    if array.ndim == 1:
        yield "a column", array[:, None]
        yield "a row", array[None]
    if array.ndim == 2 and array.shape[0] != array.shape[1]:
        yield "transposed", array.T
    if array.size == 1:
        yield "a scalar", array.item()


def broken_forms(array, rng):
    """What must be refused."""
    for name, value in ("NaN", np.nan), ("infinity", np.inf):
        spoiled = array.astype(float)
        spoiled.flat[rng.integers(array.size)] = value
        yield name, spoiled
    yield "text", np.full(array.shape, "one")
    yield "complex", array + 1j


def assert_same(found, expected, tolerance=1e-4, note=""):
    for a, b in zip(jax.tree.leaves(found), jax.tree.leaves(expected), strict=True):
        a, b = np.asarray(a) + 0.0, np.asarray(b) + 0.0
        assert a.shape == b.shape, note
        size = np.abs(b[np.isfinite(b)]).max(initial=0)
        np.testing.assert_allclose(a, b, rtol=0, atol=tolerance * size, err_msg=note)


def assert_takes_every_form(function, *, skip=(), **arrays):
    """Call `function(**arrays)`, which returns arrays, with one argument at a time in each form.

    A refusal must be a `JaxctrlError` that names the argument. `skip` holds pairs such as
    `("outputs", "NaN")`, for forms that have a meaning of their own.
    """
    arrays = {name: np.asarray(array, np.float32) for name, array in arrays.items()}
    expected, rng = function(**arrays), np.random.default_rng(0)
    assert jax.tree.leaves(expected)
    for name, array in arrays.items():
        groups = equal_forms(array), bent_forms(array), broken_forms(array, rng)
        for kind, forms in zip(("equal", "bent", "broken"), groups, strict=True):
            for form, value in forms:
                if (name, form) in skip:
                    continue
                note = f"{name} as {form}"
                try:
                    found = function(**arrays | {name: value})
                except jc.JaxctrlError as error:
                    assert kind != "equal", f"{note}: {error}"
                    assert re.search(rf"\b{name}\b", str(error)), f"{note}: {error}"
                else:
                    assert kind != "broken", f"{note} was accepted"
                    assert_same(found, expected, note=note)
