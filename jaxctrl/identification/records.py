"""Read logged data: arrays or pandas objects, of one experiment or several."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxctrl.base.checks import Allowed, Names, read_array, with_shape
from jaxctrl.base.errors import InputError, is_traced


class Signal(NamedTuple):
    """Experiments end to end. Known values stay on the host, with all their digits."""

    values: Any
    lengths: np.ndarray
    names: Names
    indexes: list[Any]
    dt: float | None

    @property
    def width(self) -> int:
        return self.values.shape[1]

    @property
    def ages(self) -> np.ndarray:
        """Each row's step within its experiment."""
        return ranges(self.lengths)


def ranges(counts: np.ndarray) -> np.ndarray:
    """`arange(count)` for each of the counts, end to end."""
    starts = (np.cumsum(counts) - counts).astype(np.int32)
    return np.arange(counts.sum(), dtype=np.int32) - np.repeat(starts, counts)


def read_signal(
    given: Any, name: str, allow: Allowed = None, names: Names = None, several: bool = False
) -> Signal:
    """Read one record or several. Named columns are put in the order of `names`, or the first's.

    If it is known to hold `several`, a matrix has an experiment of one channel in each row.
    """
    if several and getattr(given, "ndim", 0) == 2 and not _is_pandas(given):
        given = given[..., None]
    is_list = isinstance(given, list | tuple) and len(given) > 0
    pieces = list(given) if is_list and (several or _is_several(given)) else [given]
    names = names or _names(pieces[0])
    arrays = [
        _read_piece(piece, name if len(pieces) == 1 else f"{name}[{k}]", allow, names)
        for k, piece in enumerate(pieces)
    ]
    if len({array.shape[-1] for array in arrays}) > 1:
        raise InputError(f"The experiments in {name} differ in their number of channels.")
    lengths = np.concatenate([np.full(x.shape[:-2] or 1, x.shape[-2]) for x in arrays])
    if not lengths.size or not lengths.all() or not arrays[0].shape[-1]:
        raise InputError(f"{name} is empty, or has an empty experiment.")
    rows = [array.reshape(-1, array.shape[-1]) for array in arrays]
    values = rows[0] if len(rows) == 1 else (jnp if is_traced(rows) else np).concatenate(rows)
    indexes = [piece.index for piece in pieces if _is_pandas(piece)]
    return Signal(values, lengths, names, indexes, _sample_time(indexes, name))


def read_pair(
    inputs: Any, outputs: Any, names: tuple[Names, Names] = (None, None), allow: Allowed = "nan"
) -> tuple[Signal, Signal]:
    """Read inputs, and outputs that have a row for each of theirs and may have gaps."""
    u = read_signal(inputs, "inputs", names=names[0])
    y = read_signal(outputs, "outputs", allow, names[1], several=len(u.lengths) > 1)
    as_rows = all(isinstance(x, list | tuple) and hasattr(x[0], "shape") for x in (inputs, outputs))
    if as_rows and len(u.lengths) == 1 and len(inputs) > 1 and u.width == y.width > 5:
        raise InputError(
            f"These lists could be {len(inputs)} experiments of {u.width} steps, or one of "
            f"{u.width} channels. Give each experiment the shape (T, 1), or stack the rows."
        )
    check_lengths(u, y, "outputs")
    if not all(a.equals(b) for a, b in zip(u.indexes, y.indexes, strict=False)):
        raise InputError(
            "inputs and outputs have different indexes. Align them, or pass their .to_numpy() to "
            "pair the rows as they stand."
        )
    return u, y


def check_lengths(inputs: Signal, other: Signal, name: str, extra: int = 0) -> None:
    if not np.array_equal(inputs.lengths + extra, other.lengths):
        given = [np.array2string(x.lengths.squeeze(), threshold=6) for x in (inputs, other)]
        need = (
            "one more row than inputs" if extra else "a row for each, with NaN where it is missing"
        )
        raise InputError(
            f"The lengths do not match: inputs has {given[0]} rows and {name} has {given[1]}, but "
            f"needs {need}. Time is the first axis."
        )


def _sample_time(indexes: list[Any], name: str) -> float | None:
    """The step of pandas indexes of times, in seconds. An uneven index is refused."""
    if any(index.nlevels > 1 for index in indexes):
        raise InputError(f"{name} has a MultiIndex. Pass a list with one frame an experiment.")
    indexes = [x.to_timestamp() if hasattr(x, "to_timestamp") else x for x in indexes if len(x) > 1]
    times = [index.dtype.kind in "Mm" for index in indexes]
    steps = [
        np.diff(index.values) / np.timedelta64(1, "s")
        if is_time
        else np.diff(index.to_numpy(float))
        for index, is_time in zip(indexes, times, strict=True)
        if is_time or index.dtype.kind in "iuf"
    ]
    if not steps:
        return None
    usual = (every := np.concatenate(steps)).mean()
    # A stamp may jitter, but the rate may not change.
    rates = [part.mean() for part in np.array_split(every, np.clip(len(every) // 16, 1, 4))]
    if not (np.abs(every - usual) < usual / 2).all() or np.ptp(rates) > 0.05 * usual:
        raise InputError(
            f"The index of {name} does not rise in even steps, so rows are missing or out of "
            "order. Reindex with NaN for missing outputs, pass a list of the unbroken stretches, "
            "or pass .to_numpy() if the rows are in fact evenly spaced."
        )
    return float(usual) if all(times) else None


def working_dtype(*signals: Signal) -> np.dtype:
    return jax.dtypes.canonicalize_dtype(np.result_type(*(x.values.dtype for x in signals)))


def _is_pandas(value: Any) -> bool:
    return hasattr(value, "iloc")


def _names(piece: Any) -> Names:
    return tuple(piece.columns) if _is_pandas(piece) and piece.ndim == 2 else None


def _is_several(given: Any) -> bool:
    """Whether a list holds experiments, as opposed to the rows of one."""
    if _is_pandas(given[0]):
        return True
    first = given[0].shape if hasattr(given[0], "shape") else np.asarray(given[0], object).shape
    if len(first) != 1:
        return len(first) > 1
    # No record has more channels than steps.
    return first[0] > len(given) or any(np.shape(piece) != first for piece in given)


def _read_piece(piece: Any, name: str, allow: Allowed, names: Names) -> Any:
    if _is_pandas(piece):
        if names is not None and (own := _names(piece)) not in (None, names):
            if set(own) != set(names):
                raise InputError(f"{name} has the columns {own}, but needs {names}.")
            piece = piece[list(names)]
        piece = piece.to_numpy(na_value=np.nan)
    if is_traced(piece):
        array: Any = read_array(piece, name)
    else:
        # A small signal on a large offset would not survive float32.
        with jax.enable_x64():
            array = np.asarray(read_array(piece, name, allow=allow))
    array = array[:, None] if array.ndim == 1 else array
    return with_shape(array, name, ("T", "channels"), ("experiments", "T", "channels"))
