"""The CPU cores that this process may use."""

import psutil


def list_usable_cores() -> list[int]:
    """Return the indices of the cores in this process's affinity mask.

    An engine that starts more threads than this makes them spin against each other.
    """
    process = psutil.Process()
    if hasattr(process, "cpu_affinity"):  # macOS has no affinity API
        return list(process.cpu_affinity())
    return list(range(psutil.cpu_count() or 1))
