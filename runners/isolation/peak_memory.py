"""Measures how far this process's resident memory peaks above its level at a chosen moment. Linux only."""

import re
from pathlib import Path

STATUS_PATH = Path("/proc/self/status")
CLEAR_REFS_PATH = Path("/proc/self/clear_refs")
RESET_PEAK_COMMAND = "5"


class PeakMemoryMeter:
    """Starts measuring when it is created."""

    def __init__(self) -> None:
        try:
            CLEAR_REFS_PATH.write_text(RESET_PEAK_COMMAND)
            self._start_bytes = _read_peak_resident_bytes()
        except OSError:
            self._start_bytes = 0

    def read_growth_bytes(self) -> int:
        """Return the peak's excess over the start; at least 1, or 0 where it cannot be measured."""
        return max(1, _read_peak_resident_bytes() - self._start_bytes) if self._start_bytes else 0


def _read_peak_resident_bytes() -> int:
    match = re.search(rb"VmHWM:\s*(\d+) kB", STATUS_PATH.read_bytes())
    return int(match[1]) * 1024 if match else 0
