"""Inputs for experiments. Each is a (steps, channels) array whose channels have unit power."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from jaxctrl.base.checks import as_count, as_key
from jaxctrl.base.errors import InputError

Inputs = Float[Array, "steps channels"]


def gaussian(key: PRNGKeyArray, steps: int, channels: int = 1) -> Inputs:
    """Independent standard normal draws."""
    return jax.random.normal(as_key(key), _shape(steps, channels))


def rademacher(key: PRNGKeyArray, steps: int, channels: int = 1) -> Inputs:
    """Independent draws of +1 and -1: the most power that a bounded input can have."""
    return jax.random.rademacher(as_key(key), _shape(steps, channels), float)


def spherical(key: PRNGKeyArray, steps: int, channels: int = 1) -> Inputs:
    """Independent draws, uniform on the sphere of radius `sqrt(channels)`."""
    draws = gaussian(key, steps, channels)
    return draws * jax.lax.rsqrt(jnp.mean(draws**2, axis=1, keepdims=True))


def multisine(
    key: PRNGKeyArray,
    steps: int,
    channels: int = 1,
    *,
    band: Any = (0, np.pi),
    period: int | None = None,
) -> Inputs:
    """Equal sinusoids with random phases, at each harmonic of the period within the band.

    The band is in radians a step, and the period is by default the whole length. The channels take
    the harmonics in turn, so they are orthogonal over a period.
    """
    steps, channels = _shape(steps, channels)
    period = steps if period is None else as_count(period, "period", least=1)
    if np.shape(band) != (2,) or not 0 <= band[0] < band[1] <= np.pi + 1e-6:
        raise InputError(f"band must be (low, high) radians a step within [0, pi], but is {band}.")
    harmonics = np.arange(1, (period + 1) // 2)
    frequencies = 2 * np.pi * harmonics / period
    harmonics = harmonics[(band[0] <= frequencies) & (frequencies <= band[1])]
    if len(harmonics) < channels:
        raise InputError(
            f"The band holds {len(harmonics)} harmonics of the period {period}, too few for "
            f"{channels} channels. Widen it or lengthen the period."
        )
    amplitudes = np.zeros((period // 2 + 1, channels))
    amplitudes[harmonics, np.arange(len(harmonics)) % channels] = 1
    amplitudes /= np.sqrt(2 * amplitudes.sum(axis=0))
    phases = jax.random.uniform(as_key(key), amplitudes.shape, maxval=2 * np.pi)
    cycle = jnp.fft.irfft(jnp.exp(1j * phases) * amplitudes, period, axis=0, norm="forward")
    return cycle[np.arange(steps) % period]


def _shape(steps: Any, channels: Any) -> tuple[int, int]:
    return as_count(steps, "steps", least=1), as_count(channels, "channels", least=1)
