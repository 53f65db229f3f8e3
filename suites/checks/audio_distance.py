"""A distance between two waveforms that tolerates a shift of phase or of duration."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from ttsconform.fixtures.ops.encoding import Array

WINDOW_SIZE = 1024
HOP_SIZE = 256
BAND_COUNT = 40
DYNAMIC_RANGE_DB = 60.0  # below the reference's loudest band, levels count as equal


def compute_spectral_distance(actual: Array, reference: Array, sample_rate: int) -> float:
    """Return the mean difference in dB between the mel spectra, after dynamic time warping.

    The mean is over the bands that are audible in a signal, so silence does not dilute it.
    It is infinite for non-finite samples, or if the durations differ by more than a factor of two.
    """
    if not (np.isfinite(actual).all() and np.isfinite(reference).all()):
        return np.inf
    actual_levels, reference_levels = (_compute_band_levels(x, sample_rate) for x in (actual, reference))
    floor = reference_levels.max() - DYNAMIC_RANGE_DB
    actual_levels = np.maximum(actual_levels, floor)
    reference_levels = np.maximum(reference_levels, floor)
    # Each frame of the longer signal advances the other by 0, 1 or 2 frames.
    shorter, longer = sorted((actual_levels, reference_levels), key=len)
    if len(longer) > 2 * len(shorter):
        return np.inf
    costs = np.full(len(shorter) + 2, np.inf)
    costs[1] = 0
    for frame in longer:
        previous_costs = np.minimum(np.minimum(costs[2:], costs[1:-1]), costs[:-2])
        costs[2:] = previous_costs + np.abs(shorter - frame).sum(axis=1)
        costs[1] = np.inf
    audible_count = len(longer) * max((levels > floor).sum(axis=1).mean() for levels in (shorter, longer))
    # Warping can match a louder frame with a quieter part of the same envelope, and so hide a gain.
    powers = [np.mean(10 ** (levels / 10)) for levels in (shorter, longer)]
    return float(max(costs[-1] / audible_count, abs(10 * np.log10(powers[0] / powers[1]))))


def _compute_band_levels(samples: Array, sample_rate: int) -> Array:
    padded = np.pad(samples.ravel().astype(np.float64), WINDOW_SIZE // 2)
    frames = sliding_window_view(padded, WINDOW_SIZE)[::HOP_SIZE] * np.hanning(WINDOW_SIZE)
    mels = np.log1p(np.fft.rfftfreq(WINDOW_SIZE, 1 / sample_rate) / 700)
    centers, spacing = np.linspace(0, mels[-1], BAND_COUNT + 2, retstep=True)
    filters = (1 - np.abs(mels[:, None] - centers[1:-1]) / spacing).clip(0)
    return np.asarray(10 * np.log10(np.square(np.abs(np.fft.rfft(frames))) @ filters + 1e-20))
