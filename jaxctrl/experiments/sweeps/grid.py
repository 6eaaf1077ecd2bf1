"""Read a grid's axes, and stack the values that one compiled program can take."""

from collections.abc import Hashable, Iterable, Mapping, Sequence, Set
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Int, Shaped

from jaxctrl.base.errors import InputError, is_traced
from jaxctrl.experiments.storage.archive import is_key

_NUMBERS = int, float, complex  # without bool, which is a switch


class Column(NamedTuple):
    """One leaf of a group's values, stacked. A Python number is `weak`: it adopts any precision."""

    rows: Shaped[np.ndarray | jax.Array, "values ..."]
    weak: bool


class Group(NamedTuple):
    """The values of an axis that differ only in their numbers."""

    positions: Int[np.ndarray, " values"]
    structure: Any
    leaves: tuple[Any, ...]

    @property
    def columns(self) -> list[Column]:
        return [leaf for leaf in self.leaves if isinstance(leaf, Column)]

    def value(self, rows: Iterable[Any]) -> Any:
        """The value that has one row of each column."""
        rows = iter(rows)
        leaves = [next(rows) if isinstance(leaf, Column) else leaf for leaf in self.leaves]
        return self.structure.unflatten(leaves)


class Axis(NamedTuple):
    name: str
    values: Any
    labels: np.ndarray
    groups: list[Group]

    def pinned(self, position: int) -> Group:
        """One value, exactly as it was given."""
        return Group(np.array([position]), jax.tree.structure(0), (self.values[position],))


def read_grid(grid: Any) -> dict[str, Any]:
    """Each axis's values as something with a length. A range is not yet spelled out."""
    if not isinstance(grid, Mapping) or not grid or not all(isinstance(k, str) for k in grid):
        raise InputError('grid must name one or more axes, as in {"seed": range(8)}.')
    return {name: _read_values(name, values) for name, values in grid.items()}


def _read_values(name: str, values: Any) -> Any:
    is_one_value = not isinstance(values, Iterable) or getattr(values, "ndim", 1) == 0
    if is_one_value or isinstance(values, str | bytes | Set):
        raise InputError(
            f"Axis {name!r} must be a list, range, array or dict of values, but is a "
            f"{type(values).__name__}. Put a single value in a list."
        )
    if isinstance(values, jax.Array) and is_traced(values):
        raise InputError("sweep cannot run under jit, vmap or grad. Put those inside its function.")
    if hasattr(values, "__array__") and not isinstance(values, jax.Array):
        values = np.asarray(values)
        values = list(values) if values.dtype == object else values
    elif not isinstance(values, range | Mapping | jax.Array):
        values = list(values)
    if not len(values):
        raise InputError(f"Axis {name!r} has no values.")
    return values


def make_axis(name: str, given: Any) -> Axis:
    values = list(given.values()) if isinstance(given, Mapping) else given
    column = _as_one_column(values)
    if column is None:
        groups = _groups(values)
    else:
        groups = [Group(np.arange(len(values)), jax.tree.structure(0), (column,))]

    if isinstance(given, Mapping):
        labels = _labels([key if _is_label(key) else str(key) for key in given])
    elif column is None:
        labels = _labels(list(values))
    elif column.rows.ndim == 1 and not is_key(column.rows):
        labels = np.array(column.rows)
    else:
        labels = np.arange(len(values))
    return Axis(name, values, labels, groups)


def _is_numeric(leaf: Any) -> bool:
    if isinstance(leaf, np.ndarray | np.generic | jax.Array):
        is_mask = leaf.dtype == bool and leaf.ndim > 0
        return is_mask or is_key(leaf) or jnp.issubdtype(leaf.dtype, jnp.number)
    return type(leaf) in _NUMBERS


def _as_one_column(values: Any) -> Column | None:
    """The usual axis, read without a pass through pytrees."""
    if isinstance(values, np.ndarray | jax.Array):
        rows = values if is_key(values) else np.asarray(values)
        return Column(rows, False) if is_key(rows) or _is_numeric(rows[0]) else None
    if isinstance(values, range) and max(abs(values.start), abs(values.stop)) < 2**62:
        return Column(np.arange(values.start, values.stop, values.step), True)
    is_uniform = len(set(map(type, values))) == 1 and type(values[0]) in _NUMBERS
    return _stack(values) if is_uniform else None


def _stack(leaves: Sequence[Any]) -> Column:
    first = leaves[0]
    if type(first) is int:  # NumPy would round those beyond int64
        return Column(np.array(leaves, int if max(map(abs, leaves)) < 2**63 else object), True)
    if type(first) in _NUMBERS:
        return Column(np.array(leaves), True)
    if is_key(first):
        data = jnp.asarray(np.stack([jax.random.key_data(key) for key in leaves]))
        return Column(jax.random.wrap_key_data(data, impl=jax.random.key_impl(first)), False)
    return Column(np.stack(leaves), getattr(first, "weak_type", False))


def _groups(values: Any) -> list[Group]:
    members: dict[Hashable, dict[int, list[Any]]] = {}
    structures = {}
    for position, value in enumerate(values):
        leaves, structure = jax.tree.flatten(value)
        kind = structure, *map(_kind, leaves)
        members.setdefault(kind, {})[position], structures[kind] = leaves, structure

    def merged(leaves: tuple[Any, ...]) -> Any:
        is_constant = type(leaves[0]) in _NUMBERS and len(set(map(repr, leaves))) == 1
        return _stack(leaves) if _is_numeric(leaves[0]) and not is_constant else leaves[0]

    return [
        Group(np.array([*own]), structures[kind], (*map(merged, zip(*own.values(), strict=True)),))
        for kind, own in members.items()
    ]


def _kind(leaf: Any) -> Hashable:
    """What leaves must share to pass through one program."""
    if type(leaf) in _NUMBERS:
        return type(leaf)
    if _is_numeric(leaf):
        return leaf.shape, leaf.dtype, getattr(leaf, "weak_type", False)
    return type(leaf), leaf if isinstance(leaf, str | np.bool_) else id(leaf)


def _is_label(value: Any) -> bool:
    return isinstance(value, str | int | float | complex | np.generic | None)


def _labels(values: list[Any]) -> np.ndarray:
    """The values if they can be read, or else their names if those differ, or else positions."""
    labels = [_label(value) for value in values]
    if not all(map(_is_label, values)) and len(set(labels)) < len(labels):
        return np.arange(len(values))
    # Among text, xarray would read None as NaN, and a number could not be written to a file.
    has_text = any(isinstance(label, str) for label in labels)
    return np.array([*map(str, labels)] if has_text else labels)


def _label(value: Any) -> Any:
    if _is_label(value):
        return value
    if _is_numeric(value) and value.ndim == 0 and not is_key(value):
        return value.item()
    if isinstance(value, tuple | list) and all(map(_is_label, value)):
        return str(value)
    return getattr(value, "__name__", type(value).__name__)
