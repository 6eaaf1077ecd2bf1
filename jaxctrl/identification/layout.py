"""A record in standard units, cut into the blocks that the fits run over."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from jaxctrl.base.errors import InputError, checked, is_traced
from jaxctrl.identification.records import Signal, ranges

# Long enough for fast products, and short enough that a block's Jacobian stays in the cache.
_LONGEST_BLOCK = 256


class Units(NamedTuple):
    """Each channel's mean and deviation."""

    mean: Any
    scale: Any

    @classmethod
    def of(cls, signal: Signal, name: str, remedy: str) -> "Units":
        xp = jnp if is_traced(signal.values) else np
        values = signal.values if xp is jnp else signal.values.astype(float)
        seen = ~xp.isnan(values)
        count = xp.maximum(seen.sum(axis=0), 1)
        mean = xp.where(seen, values, 0).sum(axis=0) / count
        deviations = xp.where(seen, values - mean[None], 0)
        peak = xp.where(seen, values, -np.inf).max(axis=0) - xp.where(seen, values, np.inf).min(
            axis=0
        )
        varies = peak > 4 * xp.finfo(signal.values.dtype).eps * xp.abs(mean)
        which = 0 if xp is jnp else int(np.argmin(varies))
        label = repr(signal.names[which]) if signal.names else which
        peak = checked(peak, varies, InputError(f"Channel {label} of {name} {remedy}"))
        return cls(mean, peak * xp.sqrt(((deviations / peak[None]) ** 2).sum(axis=0) / count))

    def standard(self, values: Any) -> Any:
        return (values - self.mean[None]) / self.scale[None]

    def restored(self, point: Array, dtype: np.dtype) -> Any:
        """In the data's units. A known point stays on the host, where float64 always works."""
        if is_traced(point):
            return self.mean + self.scale * point
        return (self.mean + self.scale * np.asarray(point)).astype(dtype)


class Blocks(NamedTuple):
    """Each experiment fills whole blocks. What pads the last, or is missing, is an unseen zero."""

    inputs: Float[Array, "blocks steps m"]
    outputs: Float[Array, "blocks steps p"]
    seen: Bool[Array, "blocks steps p"]
    experiment: Int[Array, " blocks"]
    opens: Bool[Array, " blocks"]  # whether its experiment begins with it
    complete: Bool[Array, ""]  # whether the record has no gaps

    def each(self) -> "Blocks":
        """The fields that have a row for each block, to scan over."""
        return self._replace(complete=None)


class Layout:
    """Where the rows of experiments of some lengths go in the blocks."""

    def __init__(self, lengths: np.ndarray):
        self.lengths = lengths
        typical = lengths.mean()
        self.block = int(np.ceil(typical / np.ceil(typical / _LONGEST_BLOCK)))
        self.counts = -(-lengths // self.block)
        spans = self.counts * self.block
        self.remaining = np.repeat(lengths, spans) - ranges(spans)

    def blocks(self, inputs: Any, outputs: Any, dtype: np.dtype) -> Blocks:
        xp: Any = jnp if is_traced((inputs, outputs)) else np
        real = (self.remaining > 0).reshape(-1, self.block, 1)
        rows = (np.cumsum(real) - 1).reshape(real.shape[:2])
        inputs, outputs = (xp.asarray(values, dtype)[rows] for values in (inputs, outputs))
        seen = real & ~xp.isnan(outputs)
        experiment = np.repeat(np.arange(len(self.lengths), dtype=np.int32), self.counts)
        filled = xp.where(real, inputs, 0), xp.where(seen, outputs, 0)
        opens, complete = ranges(self.counts) == 0, ~xp.isnan(outputs).any()
        return Blocks(*jax.device_put((*filled, seen, experiment, opens, complete)))

    def count(self, depth: int) -> int:
        """How many windows of this many steps lie within an experiment."""
        return int(np.maximum(self.lengths - depth + 1, 0).sum())

    def windows(self, depth: int, most: int, padded: bool = True) -> Int[np.ndarray, " windows"]:
        """The first rows of those windows, or of `most` of them, in the blocks or the record."""
        remaining = self.remaining if padded else self.remaining[self.remaining > 0]
        starts = np.flatnonzero(remaining >= depth).astype(np.int32)
        return starts[spread_out(len(starts), most)]


def spread_out(count: int, most: int) -> Int[np.ndarray, " indices"]:
    """All indices below `count`, or `most` of them that cover the range and follow no period."""
    if count <= most:
        return np.arange(count)
    return (np.sort(np.arange(most) * 5**0.5 % 1) * count).astype(int)
