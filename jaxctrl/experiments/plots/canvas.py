"""What all figures share: axes, users' text and users' arrays."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from jaxctrl.base.checks import Shape, with_shape
from jaxctrl.base.errors import InputError

if TYPE_CHECKING:
    from matplotlib.axes import Axes


def axes_or_new(ax: "Axes | None") -> "Axes":
    if ax is not None:
        return ax
    try:
        from matplotlib import pyplot
    except ModuleNotFoundError as error:
        error.add_note("jaxctrl.plot needs the plot extra: pip install matplotlib")
        raise
    return pyplot.subplots(figsize=(6.4, 3.6), layout="constrained")[1]


def text(label: Any) -> str:
    """Matplotlib takes `$` for mathematics, and leaves a label with a leading `_` off legends."""
    shown = f"{label:.4g}" if isinstance(label, float | np.floating) else str(label)
    return " " * shown.startswith("_") + shown.replace("$", r"\$")


def add_legend(ax: "Axes") -> None:
    if ax.get_legend_handles_labels()[0]:
        ax.legend(fontsize="small")


def by_name(given: Any) -> Mapping[Any, Any]:
    """Several things by name, or one whose name is empty."""
    return given if isinstance(given, Mapping) else {"": given}


def read(value: Any, name: str, *shapes: Shape) -> np.ndarray:
    """A float64 array of one of these shapes. NaN is allowed, and drawn as a gap."""
    try:
        is_complex, array = np.iscomplexobj(value), np.real(np.ma.asarray(value)).astype(float)
    except (TypeError, ValueError):
        raise InputError(f"{name} must be an array, but is a {type(value).__name__}.") from None
    if is_complex or array.size == 0:
        raise InputError(
            f"{name} must hold real numbers, but is {'complex' if is_complex else 'empty'}."
        )
    array = np.ma.filled(array, np.nan)
    return np.asarray(with_shape(array, name, *shapes))  # pyright: ignore[reportArgumentType]
