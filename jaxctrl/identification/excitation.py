"""Inputs for experiments. Each is a (steps, channels) array whose channels have unit power."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from jaxctrl.base.checks import as_count, as_key, read_array
from jaxctrl.base.errors import InputError, is_traced
from jaxctrl.base.tracing import compiled

Inputs = Float[Array, "steps channels"]


def gaussian(key: PRNGKeyArray, steps: int, channels: int = 1) -> Inputs:
    """Independent standard normal draws, as a (steps, channels) array."""
    return _normal(as_key(key), _shape(steps, channels))


@compiled
def _normal(key: PRNGKeyArray, shape: tuple[int, int]) -> Inputs:
    return jax.random.normal(key, (math.prod(shape),)).reshape(shape)  # short rows are slower


def rademacher(key: PRNGKeyArray, steps: int, channels: int = 1) -> Inputs:
    """Independent draws of +1 and -1: the most power that a bounded input can have.

    >>> jc.excitation.rademacher(jax.random.key(0), 100, 2).shape
    (100, 2)
    """
    return _signs(as_key(key), _shape(steps, channels))


@compiled
def _signs(key: PRNGKeyArray, shape: tuple[int, int]) -> Inputs:
    count = math.prod(shape)
    words = jax.random.bits(key, (-(-count // 32), 1), jnp.uint32)  # each bit is a draw
    bits = (words >> jnp.arange(32, dtype=jnp.uint32)[None]) & 1
    return (2 * bits.astype(float) - 1).ravel()[:count].reshape(shape)


def spherical(key: PRNGKeyArray, steps: int, channels: int = 1) -> Inputs:
    """Independent draws, uniform on the sphere of radius `sqrt(channels)`."""
    return _on_sphere(as_key(key), _shape(steps, channels))


@compiled
def _on_sphere(key: PRNGKeyArray, shape: tuple[int, int]) -> Inputs:
    draws = _normal(key, (shape[1], shape[0]))  # a sum along the first axis is the quicker
    return (draws * jax.lax.rsqrt(jnp.mean(draws**2, axis=0, keepdims=True))).T


def multisine(
    key: PRNGKeyArray,
    steps: int,
    channels: int = 1,
    *,
    band: Any = (0, np.pi),
    period: int | None = None,
) -> Inputs:
    """Equal sinusoids with random phases, at each harmonic of the period within the band.

    The channels take the harmonics in turn, so they are orthogonal over a period.

    Args:
        key: seeds the phases.
        steps: the number of rows.
        channels: the number of columns.
        band: the lowest and the highest frequency, in radians a step.
        period: in steps; by default the whole length.

    Raises:
        InputError: the band holds fewer harmonics than there are channels.
    """
    steps, channels = _shape(steps, channels)
    period = steps if period is None else as_count(period, "period", least=1)
    if is_traced(band):
        raise InputError("band sets the number of sinusoids, so it must not be traced.")
    low, high = np.asarray(read_array(band, "band", (2,))).tolist()
    if not 0 <= low < high <= np.pi + 1e-6:
        raise InputError(f"band must be (low, high) radians a step within [0, pi], but is {band}.")
    # An edge that is a harmonic counts, however it was rounded.
    first = max(math.ceil((1 - 1e-7) * low * period / (2 * np.pi)), 1)
    stop = min(math.floor((1 + 1e-7) * high * period / (2 * np.pi)) + 1, (period + 1) // 2)
    if stop - first < channels:
        raise InputError(
            f"The band holds {max(stop - first, 0)} harmonics of the period {period}, too few for "
            f"{channels} channels. Widen it, or raise steps or period."
        )
    return _sinusoids(as_key(key), first, stop - first, period, (steps, channels))


@compiled
def _sinusoids(
    key: PRNGKeyArray, first: int, count: int, period: int, shape: tuple[int, int]
) -> Inputs:
    steps, channels = shape
    phases, lines = jax.random.uniform(key, (count,), maxval=2 * np.pi), jnp.arange(count)
    owners = lines % channels
    shares = ((count - owners + channels - 1) // channels).astype(phases.dtype)  # lines a channel
    values = jax.lax.complex(*(f(phases) * jax.lax.rsqrt(2 * shares) for f in (jnp.cos, jnp.sin)))
    empty = jnp.zeros((channels, period // 2 + 1), values.dtype)
    spectra = empty.at[owners, first + lines].set(values)
    cycle = jnp.fft.irfft(spectra, period, norm="forward").T
    return jnp.tile(cycle, (-(-steps // period), 1))[:steps]


def _shape(steps: Any, channels: Any) -> tuple[int, int]:
    return as_count(steps, "steps", least=1), as_count(channels, "channels", least=1)
