"""A linear model from a logged record."""

import functools
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxctrl.base.batching import in_any_run
from jaxctrl.base.checks import as_count
from jaxctrl.base.errors import (
    DivergenceError,
    InputError,
    all_finite,
    checked,
    is_traced,
    is_violated,
)
from jaxctrl.base.numerics import symmetric
from jaxctrl.base.tracing import precise, settled
from jaxctrl.identification import search, subspace
from jaxctrl.identification.diagnostics import grows, quarters
from jaxctrl.identification.layout import Blocks, Layout, Units
from jaxctrl.identification.model import IdentifiedModel
from jaxctrl.identification.noise_model import noise_covariances
from jaxctrl.identification.order import (
    allowed_orders,
    check_length,
    chosen_order,
    enough_outputs,
    is_supported,
)
from jaxctrl.identification.predictor import Fit, trace
from jaxctrl.identification.records import read_pair, working_dtype
from jaxctrl.identification.refinement import Refined, error_covariance
from jaxctrl.identification.verdict import judge
from jaxctrl.models.linear_system import LinearSystem
from jaxctrl.models.noise import GaussianNoise

_SEEMS_UNSTABLE = (
    "This record looks like that of an unstable plant under feedback. The model returned is the "
    "stable one that simulates it best. For the plant itself, pass closed_loop=True."
)
_SHOWS_FEEDBACK = (
    "The inputs seem to answer the outputs, and a fit for an open loop would take the controller "
    "for part of the plant. Pass closed_loop=True, or closed_loop=False if nothing chose the "
    "inputs from the outputs."
)


@settled
def identify(
    inputs: Any,
    outputs: Any,
    order: int | None = None,
    *,
    feedthrough: bool | None = None,
    closed_loop: bool | None = None,
    dt: Any = None,
) -> IdentifiedModel:
    """Fit a linear model, with its offsets, initial states and noise, to a logged record.

    Subspace estimates are refined by Gauss-Newton steps through the simulation. The model is
    stable unless the record itself grows or `closed_loop` is set. With `order` it
    runs under `jit` and `vmap`. It has no derivative.

    Args:
        inputs: a (T, m) array or pandas object, or a list of them for several experiments.
        outputs: likewise, with a row for each row of the inputs. NaN marks a gap.
        order: the number of states. By default it is chosen from the singular values, up to 20.
        feedthrough: whether `y_t` depends on `u_t`. If not, D is zero, and a controller sees the
            output before it acts. By default D is kept if the record shows it beyond chance, and
            always under a transformation.
        closed_loop: set it if a controller chose the inputs from the outputs. The model is then
            the best one-step predictor, has no feedthrough, and may be unstable. By default the
            loop is taken to be open, but a record that shows feedback is refused.
        dt: the sample time; by default the step of a pandas time index, in seconds.

    Raises:
        InputError: the record is too short, too poorly excited or too simple for this order, or
            shows feedback. Under a transformation, what depends on its values gives a model of
            NaN instead.
    """
    if feedthrough and closed_loop:
        raise InputError(
            "With closed_loop, feedthrough cannot be told from the controller. Leave it out."
        )
    u, y = read_pair(inputs, outputs)
    if order is not None:
        order = as_count(order, "order", least=1)
    elif is_traced((u, y)):
        raise InputError("The order sets shapes, so under jit or vmap it must be given.")
    layout, dtype = Layout(u.lengths), working_dtype(u, y)
    check_length(layout, order or 1, u.width, y.width)
    u, y = (x._replace(values=_no_derivative(x.values)) if is_traced(x) else x for x in (u, y))
    units = (
        Units.of(u, "inputs", "is constant, so it does not excite the plant. Vary it or drop it."),
        Units.of(y, "outputs", "is constant or all missing, so it shows nothing. Drop it."),
    )
    inputs, outputs = (
        x.standard(raw.values).astype(dtype) for x, raw in zip(units, (u, y), strict=True)
    )
    inputs = enough_outputs(inputs, outputs, order or 1)
    inputs, allowed = allowed_orders(layout, inputs, y.width, order)
    blocks = layout.blocks(inputs, outputs, dtype)
    in_doubt = feedthrough is None and not closed_loop and not is_traced(blocks)
    feedthrough = not closed_loop if feedthrough is None else bool(feedthrough)

    attempt = functools.partial(_attempt, blocks, layout, allowed, feedthrough)
    predictor, starts, strengths = _through_gaps(attempt, blocks)
    fit = predictor.fit
    if not closed_loop:
        growing = _grows(outputs, inputs, quarters(u.ages), 1)
        # Under feedback the predictor is not the model returned, so it is no judge of D.
        is_judge = in_doubt and not judge(fit, blocks, layout, growing).under_feedback
        if is_judge and (bare := search.without_feedthrough(predictor, blocks)):
            fit, feedthrough = bare, False
        fit, verdict = search.best_model(starts, fit, blocks, layout, feedthrough, growing)
        if closed_loop is None:
            fit = checked(fit, ~verdict.misled, InputError(_SHOWS_FEEDBACK))
        if is_violated(~verdict.under_feedback):
            warnings.warn(_SEEMS_UNSTABLE, stacklevel=3)
    if in_doubt:  # a clean record's errors are all rounding, which no test of chance can judge
        feedthrough = bool(np.abs(np.asarray(fit.model.D)).max() > 100 * jnp.finfo(dtype).eps)

    scales = tuple(unit.scale.astype(dtype) for unit in units)
    matrices, covariances, finite = _in_data_units(fit, blocks, *scales)
    error = DivergenceError("The fit overflowed. Look for outliers, or lower the order.")
    (A, B, C, D), covariances, fit = checked((matrices, covariances, fit), finite, error)
    offsets = (
        units[0].restored(fit.model.input_offset, u.values.dtype),
        units[1].restored(fit.model.output_offset, y.values.dtype),
    )
    system = LinearSystem(A, B, C, D if feedthrough else None, (y.dt or u.dt) if dt is None else dt)
    noise = GaussianNoise(*covariances)
    return IdentifiedModel(system, noise, *offsets, fit.initial_states, strengths, u.names, y.names)


class _Attempt(NamedTuple):
    predictor: Refined
    starts: list[subspace.Start]
    strengths: Array


def _attempt(
    blocks: Blocks, layout: Layout, allowed: range, feedthrough: bool, guesses: Array
) -> _Attempt:
    """Settle the order and fit a predictor, starting from gaps filled by `guesses`."""
    m, p = blocks.inputs.shape[2], blocks.outputs.shape[2]
    horizons = subspace.horizons(layout, allowed, m, p)
    analyses = [subspace.analyse(blocks, guesses, layout, horizon) for horizon in horizons]
    order, strengths = chosen_order([x.variates.strengths for x in analyses], allowed)
    if allowed[0] < order == len(strengths):  # these horizons cannot show a higher one
        return _attempt(blocks, layout, range(order, allowed.stop), feedthrough, guesses)
    if order + 1 > horizons[0] and len(allowed) > 1:  # the short horizon is too short for it
        chosen = _attempt(blocks, layout, range(order, order + 1), feedthrough, guesses)
        return chosen._replace(strengths=strengths)
    starts = [subspace.first_estimate(each, order, m, p, feedthrough) for each in analyses]
    starts = checked(starts, *is_supported(strengths, order))
    predictor = search.best_predictor(starts, blocks, len(layout.lengths), feedthrough)
    return _Attempt(predictor, starts, strengths)


def _through_gaps(attempt: Callable[[Array], _Attempt], blocks: Blocks) -> _Attempt:
    """Bridge gaps by straight lines, and try again with what the resulting model predicts there."""
    if not is_traced(blocks) and blocks.complete:
        return attempt(blocks.outputs)
    guesses = subspace.interpolated(blocks)
    if not is_traced(blocks):
        return attempt(_predictions(attempt(guesses).predictor.fit, blocks))

    def again(_: int, carry: tuple[Array, _Attempt]) -> tuple[Array, _Attempt]:
        found = attempt(carry[0])
        return _predictions(found.predictor.fit, blocks), found

    unused = jax.tree.map(jnp.zeros_like, jax.eval_shape(attempt, guesses))
    return jax.lax.fori_loop(0, 1 + in_any_run(~blocks.complete), again, (guesses, unused))[1]


@jax.custom_jvp
def _no_derivative(values: Array) -> Array:
    return values


@_no_derivative.defjvp
def _(primals: Any, tangents: Any) -> Any:
    raise InputError(
        "identify searches among models, and has no derivative. identify_dynamics, identify_markov "
        "and identify_bilinear have."
    )


_grows = jax.jit(precise(grows), static_argnames="degree")


@jax.jit
@precise
def _predictions(fit: Fit, blocks: Blocks) -> Array:
    return trace(fit, blocks).predictions


@jax.jit
@precise
def _in_data_units(fit: Fit, blocks: Blocks, u_scale: Array, y_scale: Array) -> tuple:
    model, (states, errors, _) = fit.model, trace(fit, blocks)
    process, measurement = noise_covariances(model, error_covariance(errors, blocks))
    real = blocks.seen.any(axis=2, keepdims=True)
    states = jnp.where(real, states, 0).reshape(-1, states.shape[-1])
    prior = symmetric(states.T @ states) / real.sum().astype(states.dtype)
    u_scale, y_scale = u_scale[None], y_scale[:, None]
    matrices = model.A, model.B / u_scale, y_scale * model.C, y_scale * model.D / u_scale
    covariances = process, y_scale * measurement * y_scale.T, None, prior
    return matrices, covariances, all_finite((matrices, covariances))
