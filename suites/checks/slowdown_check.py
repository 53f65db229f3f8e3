"""The limit for a server's later requests, derived from its first ones."""

from collections.abc import Iterable

from ttsconform.suites.checks.roofline import Ceiling
from ttsconform.suites.results.formatting import format_duration

MAX_SLOWDOWN_FACTOR = 3  # a lower clock rate or a shared core costs up to about 2
JITTER_SECONDS = 0.1  # of the network and the scheduler


def compute_slowdown_ceiling(early_real_time_factors: Iterable[float], audio_seconds: float) -> Ceiling:
    """Return the longest time that a later request for `audio_seconds` of audio may take.

    The baseline is the fastest early request, because the slowdown may begin among the early ones.
    """
    baseline_seconds = min(early_real_time_factors) * audio_seconds
    return Ceiling(
        MAX_SLOWDOWN_FACTOR * baseline_seconds + JITTER_SECONDS,
        f"{MAX_SLOWDOWN_FACTOR} times the {format_duration(baseline_seconds)} at the first requests' "
        f"best speed, plus {format_duration(JITTER_SECONDS)}",
    )
