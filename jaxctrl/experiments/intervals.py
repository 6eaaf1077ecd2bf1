"""Confidence intervals for means over seeds."""

import numpy as np
from jaxtyping import Float

from jaxctrl.base.errors import InputError


def mean_and_margin(
    samples: Float[np.ndarray, "..."], axis: int, confidence: float
) -> tuple[np.ndarray, np.ndarray]:
    """The mean, and the half-width of Student's interval for it, which is NaN for one sample."""
    from scipy.special import stdtrit

    if not 0 < confidence < 1:
        raise InputError(f"confidence must lie between 0 and 1, such as 0.95, not {confidence}.")
    count = samples.shape[axis]
    samples = np.where(np.isfinite(samples), samples, np.nan)
    mean = samples.mean(axis, dtype=float)
    if count == 1:
        return mean, np.full_like(mean, np.nan)
    error = samples.std(axis, dtype=float, ddof=1) / count**0.5
    return mean, stdtrit(count - 1, (1 + confidence) / 2) * error
