"""Figures of runs, estimates and models."""

import itertools
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from jaxctrl.base.errors import InputError
from jaxctrl.core.rollout import Run
from jaxctrl.experiments.plots.canvas import add_legend, axes_or_new, by_name, read, text

if TYPE_CHECKING:
    from matplotlib.axes import Axes

Channels = int | Sequence[int] | Mapping[str, int] | None

_SYMBOLS = {"states": "x", "actions": "u", "observations": "y", "disturbances": "w", "costs": "c"}
_STYLES = "-", "--", ":", "-."


def trajectories(
    runs: Run | Mapping[str, Run],
    series: str = "states",
    *,
    channels: Channels = None,
    ax: "Axes | None" = None,
) -> "Axes":
    """A run's recorded series against time, or several runs' by name.

    Args:
        series: "states", "actions", "observations", "disturbances" or "costs".
        channels: which to draw, by index, or as a dict that names them; by default all.
    """
    if series not in _SYMBOLS:
        raise InputError(f"series must be one of {list(_SYMBOLS)}, but is {series!r}.")
    records = {name: _series(run, series) for name, run in by_name(runs).items()}
    ax = axes_or_new(ax)
    for name, (steps, values) in records.items():
        chosen, colour = _channels(channels, values.shape[1], _SYMBOLS[series]), None
        for (symbol, index), style in zip(chosen.items(), itertools.cycle(_STYLES)):
            label = text(f"{name} {symbol}".strip() if len(chosen) > 1 else name or symbol)
            # One run has a colour for each channel. Several have one each, and a style a channel.
            look = {"color": colour, "linestyle": style} if len(records) > 1 else {}
            colour = ax.plot(steps, values[:, index], label=label, lw=1.2, **look)[0].get_color()
    ax.set(xlabel="step", ylabel=series)
    add_legend(ax)
    return ax


def _series(run: Any, series: str) -> tuple[np.ndarray, np.ndarray]:
    if not isinstance(run, Run) or getattr(run, series) is None or run.ok.ndim:
        raise InputError(f"runs must be one rollout that recorded {series}, or a dict of them.")
    values = read(getattr(run, series), series, ("T",), ("T", "channels"))
    end = int(run.final.t) + (series == "states")
    return np.arange(end - len(values), end), values[:, None] if values.ndim == 1 else values


def _channels(channels: Channels, count: int, symbol: str) -> Mapping[str, int]:
    if not isinstance(channels, Mapping):
        indices = range(count) if channels is None else np.atleast_1d(channels).tolist()
        channels = {f"{symbol}[{index}]": index for index in indices}
    if not all(index in range(-count, count) for index in channels.values()):
        raise InputError(f"channels must be below {count}, but are {list(channels.values())}.")
    return channels


def beliefs(
    means: Any,
    covariances: Any,
    truth: Any = None,
    *,
    channels: Channels = None,
    ax: "Axes | None" = None,
) -> "Axes":
    """Estimates of the state, with bands of two standard deviations, and the true states dotted.

    Args:
        means, covariances: (T, n) and (T, n, n), from a Kalman filter or a controller's state.
        truth: a run's `states`, with or without the last.
        channels: as in `trajectories`.
    """
    covariances = read(covariances, "covariances", ("T", "n", "n"))
    means = read(means, "means", covariances.shape[:2])
    steps, n = means.shape
    spread = 2 * np.sqrt(covariances.diagonal(0, 1, 2))
    truth = None if truth is None else read(truth, "truth", (steps, n), (steps + 1, n))[:steps]
    chosen, ax = _channels(channels, n, "x"), axes_or_new(ax)
    for name, index in chosen.items():
        mean, width = means[:, index], spread[:, index]
        colour = ax.plot(mean, label=text(name), lw=1.2)[0].get_color()
        ax.fill_between(range(steps), mean - width, mean + width, color=colour, alpha=0.2, lw=0)
    if truth is not None:
        ax.plot(truth[:, list(chosen.values())], "k:", lw=1)[0].set_label("truth")
    ax.set(xlabel="step", ylabel="state")
    add_legend(ax)
    return ax


def singular_values(values: Any, *, order: int | None = None, ax: "Axes | None" = None) -> "Axes":
    """A model's `singular_values` on a log scale, with a line after the first `order` of them."""
    values = read(values, "values", ("count",))
    ax = axes_or_new(ax)
    ax.semilogy(1 + np.arange(len(values)), np.where(values > 0, values, np.nan), "o-", ms=4)
    if order is not None:
        ax.axvline(order + 0.5, color="grey", linestyle=":", label=f"order {order}")
    ax.set(xlabel="index", ylabel="singular value")
    ax.locator_params("x", integer=True)
    add_legend(ax)
    return ax


def preferences(states: Any, catalogue: Any = None, *, ax: "Axes | None" = None) -> "Axes":
    """Users' paths, from a hollow dot to a full one, among the directions of a catalogue's items.

    Beyond two dimensions it shows the plane that holds most of the last preferences.

    Args:
        states: (T, d) for one user, or (users, T, d).
        catalogue: (items, d).
    """
    paths = read(states, "states", ("T", "d"), ("users", "T", "d"))
    paths = paths.reshape(-1, *paths.shape[-2:])
    if (d := paths.shape[-1]) < 2:
        raise InputError("states must have two or more dimensions. Draw one with trajectories.")
    items = None if catalogue is None else read(catalogue, "catalogue", ("items", d))
    # The first preferences settle the second direction, if all the last ones lie on a line.
    ends = np.nan_to_num(np.concatenate([paths[:, -1], 0.1 * paths[:, 0]]))
    plane = np.eye(2) if d == 2 else np.linalg.eigh(ends.T @ ends)[1][:, :-3:-1]
    paths, angles = paths @ plane, np.linspace(0, 2 * np.pi, 200)

    ax = axes_or_new(ax)
    ax.plot(np.cos(angles), np.sin(angles), color="lightgrey", lw=1)
    if items is not None:
        directions = items @ plane / np.linalg.norm(items, axis=1, keepdims=True)
        ax.scatter(*directions.T, marker="x", color="grey", s=18, lw=1, label="items")
    colour = ax.plot(*paths[:, -1].T, "o", ms=5, mec="black", zorder=3, label="last")[0].get_color()
    ax.plot(*paths[:, 0].T, "o", ms=4, color=colour, mfc="white", zorder=2.5, label="first")
    ax.plot(*paths.T, color=colour, lw=0.7, alpha=max(len(paths) ** -0.5, 0.05))
    ax.set(aspect="equal", xlabel="first direction", ylabel="second direction")
    ax.legend(fontsize="small", loc="upper left", bbox_to_anchor=(1, 1))
    return ax
