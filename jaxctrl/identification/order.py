"""Which orders a record allows, and which it shows."""

import warnings
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxctrl.base.errors import InputError, checked, is_traced
from jaxctrl.identification.diagnostics import richness
from jaxctrl.identification.layout import Layout
from jaxctrl.identification.subspace import least_horizon

_HIGHEST_CHOSEN = 20
# Singular values, as multiples of what noise gives: one that shows a state, and one too small even
# for noise in a record whose first is that of clean data.
_SIGNIFICANT, _ABSENT, _CLEAN = 1.5, 0.1, 1e3


def _spare_windows(layout: Layout, order: int, m: int, p: int) -> int:
    horizon = least_horizon(order, p)
    return layout.count(2 * horizon) - 3 * horizon * (m + p)


def check_length(layout: Layout, order: int, m: int, p: int) -> None:
    if (spare := _spare_windows(layout, order, m, p)) < 0:
        depth = 2 * least_horizon(order, p)
        raise InputError(
            f"Too few samples: order {order} with {m} inputs and {p} outputs needs "
            f"{layout.count(depth) - spare} stretches of {depth} steps, which may overlap, and "
            f"there are {layout.count(depth)}. Record more or lower the order. Time is the first "
            "axis."
        )


def enough_outputs(inputs: Any, outputs: Any, order: int) -> Any:
    """The inputs, if the outputs that are not missing outnumber what a model has to fit."""
    m, p = inputs.shape[1], outputs.shape[1]
    needed, total = m + 2, order * (m + 2 * p + 1) + p * (m + 2)
    seen = (~(jnp if is_traced(outputs) else np).isnan(outputs)).sum(axis=0)
    error = InputError(
        f"Too few samples: order {order} needs {needed} values of each output that are not "
        f"missing, and {total} in all. Record more or lower the order."
    )
    enough = (seen >= needed).all() & (seen.sum() >= total)
    return checked(inputs, enough, error)


def allowed_orders(layout: Layout, inputs: Any, p: int, order: int | None) -> tuple[Any, range]:
    """The inputs if they excite the plant, and the given order or all that the record allows."""

    def needed(order: int) -> int:
        return max(3, order + -(-order // p))

    least = order or 1
    ranks, independent = richness(layout, inputs, needed(max(least, _HIGHEST_CHOSEN)))
    ranks = ranks if is_traced(ranks) else np.asarray(ranks)
    poorest = 0 if is_traced(ranks) else int(ranks.argmin())
    poor = InputError(
        f"Input {poorest} does not excite the plant enough: its order of excitation is "
        f"{0 if is_traced(ranks) else ranks[poorest]} (a sinusoid gives 2), and a model of order "
        f"{least} needs {needed(least)}. Use a richer signal, such as those in jaxctrl.excitation, "
        "or a lower order. Log that many samples on each side of a step."
    )
    dependent = InputError(
        "One input is a combination of the others, perhaps delayed, so they do not excite the "
        "plant apart. Drop it, or vary it on its own."
    )
    inputs = checked(checked(inputs, ranks >= needed(least), poor), independent, dependent)
    highest = order or max(
        k
        for k in range(1, _HIGHEST_CHOSEN + 1)
        if needed(k) <= ranks[poorest] and _spare_windows(layout, k, inputs.shape[1], p) >= 0
    )
    return inputs, range(least, highest + 1)


def chosen_order(spectra: Sequence[Array], allowed: range) -> tuple[int, Float[Array, " k"]]:
    """The order, and each state's singular value over the horizon that shows it best."""
    xp = jnp if is_traced(spectra) else np
    short, long = map(xp.asarray, spectra)
    strengths = xp.maximum(long, xp.pad(short, (0, len(long) - len(short))))
    if len(allowed) == 1:
        return allowed[0], jnp.asarray(strengths)
    if (shown := int(np.sum(strengths > _SIGNIFICANT))) > allowed[-1] == _HIGHEST_CHOSEN:
        warnings.warn(
            f"The record shows {shown} states or more, and {_HIGHEST_CHOSEN} were fitted. Pass a "
            "higher order, or shift the inputs to take out a long delay.",
            stacklevel=2,
        )
    return int(np.clip(shown, allowed[0], allowed[-1])), jnp.asarray(strengths)


def is_supported(strengths: Array, order: int) -> tuple[Any, InputError]:
    """Whether fewer states leave more than rounding, and the error if they do not."""
    values = strengths if is_traced(strengths) else np.asarray(strengths)
    present = (values > _ABSENT) | (values[0] < _CLEAN)
    count = 0 if is_traced(present) else present.sum()
    return present[order - 1], InputError(
        f"The data cannot support order {order}: {count} states explain them to rounding. Lower "
        "the order, or leave it out to have it chosen."
    )
