"""Figures of many runs: regret over seeds, and the results of sweeps."""

from typing import TYPE_CHECKING, Any

import numpy as np

from jaxctrl.base.errors import InputError, all_finite
from jaxctrl.experiments.comparison import Comparison
from jaxctrl.experiments.intervals import mean_and_margin
from jaxctrl.experiments.plots.canvas import add_legend, axes_or_new, by_name, read, text

if TYPE_CHECKING:
    import xarray
    from matplotlib.axes import Axes

_MOST_TICKS, _ROOM_FOR_LETTERS = 8, 36


def regret(
    curves: Any,
    disturbance: str | None = None,
    *,
    confidence: float = 0.95,
    ax: "Axes | None" = None,
) -> "Axes":
    """Mean regret against time, with a confidence band. A curve ends where one of its runs fails.

    Such a curve is marked in the legend, and may leave the axes, as it would flatten the rest.

    Args:
        curves: a `Comparison`; or a (T,) or (seeds, T) array of regrets, or a dict of those.
        disturbance: which of a comparison's to draw, if it has several.
    """
    if isinstance(curves, Comparison):
        names = curves.runs.disturbance.values.tolist()
        disturbance = names[0] if disturbance is None and len(names) == 1 else disturbance
        if disturbance not in names:
            raise InputError(f"disturbance must be one of {names}, but is {disturbance!r}.")
        chosen = curves.runs.regret.sel(disturbance=disturbance)
        curves = dict(zip(chosen.controller.values, chosen.values, strict=True))
    samples = {k: read(x, "curves", ("T",), ("seeds", "T")) for k, x in by_name(curves).items()}
    ax = axes_or_new(ax)
    whole = []
    for name, values in samples.items():
        mean, margin = mean_and_margin(np.atleast_2d(values), 0, confidence)
        steps = 1 + np.arange(len(mean))
        if is_whole := np.isfinite(mean).all():
            whole += [*mean, *(mean - margin), *(mean + margin)]
        label = text(name if is_whole else f"{name} (failed)".strip())
        colour = ax.plot(steps, mean, label=label)[0].get_color()
        ax.fill_between(steps, mean - margin, mean + margin, color=colour, alpha=0.25, lw=0)
    if whole and not all_finite(list(samples.values())):
        low, high = np.nanmin(whole), np.nanmax(whole)
        room = 0.05 * (high - low) or 1
        ax.set_ylim(low - room, high + room)
    ax.set(xlabel="step", ylabel="regret")
    if disturbance is not None:
        ax.set_title(text(disturbance))
    add_legend(ax)
    return ax


def heatmap(values: "xarray.DataArray", *, log: bool = False, ax: "Axes | None" = None) -> "Axes":
    """A result over two axes of a sweep, the first of them upwards. Failed cells are grey.

    Args:
        values: such as `results.cost.mean("seed", skipna=False)`.
        log: whether the colours have a log scale.
    """
    rows, columns = _dimensions(values, 2)
    cells = read(values, "values", ("rows", "columns"))
    if log and not (np.isfinite(cells).any() and np.nanmin(cells) > 0):
        raise InputError("A log scale needs values that are positive. Leave out log.")
    ax = axes_or_new(ax)
    scale = "log" if log else "linear"
    image = ax.imshow(cells, norm=scale, origin="lower", aspect="auto", interpolation="nearest")
    image.set_cmap(image.get_cmap().with_extremes(bad="lightgrey"))
    ax.figure.colorbar(image, ax=ax, label=text(values.name or ""))
    for axis, name in (ax.yaxis, rows), (ax.xaxis, columns):
        labels = values[name].values
        is_numeric = labels.dtype.kind in "iuf"
        stride = -(-len(labels) // _MOST_TICKS) if is_numeric else 1
        shown = list(map(text, labels[::stride]))
        is_crowded = axis is ax.xaxis and len(shown) * max(map(len, shown)) > _ROOM_FOR_LETTERS
        slant = {"rotation": 40, "rotation_mode": "anchor", "ha": "right"} if is_crowded else {}
        axis.set_ticks(range(0, len(labels), stride), shown, **slant)
        axis.set_label_text(text(name))
    return ax


def rate(values: "xarray.DataArray", against: str, *, ax: "Axes | None" = None) -> "Axes":
    """A result against one axis of a sweep on log scales, with the fitted power in the legend.

    Args:
        values: such as `results.error.median("seed")`. A second dimension gives a line a value.
        against: the axis to lay out horizontally.
    """
    dimensions = _dimensions(values, 1, 2)
    if against not in dimensions:
        raise InputError(f"against must be one of {list(dimensions)}, but is {against!r}.")
    values = values.sortby(against).transpose(..., against)
    sizes = read(values[against], f"Axis {against!r}", ("points",))
    lines = np.atleast_2d(read(values, "values", ("points",), ("lines", "points")))
    if (sizes <= 0).any() or (lines <= 0).any():
        raise InputError("Log scales need the values and their axis to be positive.")
    other = values.dims[0]
    names = (
        [f"{text(other)} {text(x)}: " for x in values[other].values] if values.ndim == 2 else [""]
    )

    ax = axes_or_new(ax)
    for name, line in zip(names, lines, strict=True):
        known = np.isfinite(line)
        (drawn,) = ax.loglog(sizes, line, "o", ms=4, label=f"{name}too few points")
        if len(set(sizes[known])) > 1:
            slope, level = np.polyfit(np.log(sizes[known]), np.log(line[known]), 1)
            ax.loglog(sizes, np.exp(level + slope * np.log(sizes)), color=drawn.get_color(), lw=1)
            drawn.set_label(f"{name}slope {slope:.2f}")
    ax.set(xlabel=text(against), ylabel=text(values.name or ""))
    add_legend(ax)
    return ax


def _dimensions(values: Any, *counts: int) -> tuple[Any, ...]:
    if not hasattr(values, "dims") or not hasattr(values, "ndim"):
        raise InputError(
            "values must be one variable of a sweep's results, such as results.cost, but is a "
            f"{type(values).__name__}."
        )
    if values.ndim not in counts:
        raise InputError(
            f"values has the dimensions {values.dims}, but needs {' or '.join(map(str, counts))}. "
            'Select or average over the rest, as in .sel(memory=10) or .mean("seed").'
        )
    return values.dims
