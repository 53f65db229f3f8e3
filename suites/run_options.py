"""The typed options of a run. This module imports nothing heavy, so that `--help` stays fast."""

from dataclasses import dataclass
from pathlib import Path

DEFAULT_OUTPUT_DIRECTORY = Path("ttsconform-results")
REPLAY_OUTPUT_DIRECTORY = Path("ttsconform-replay")  # so that a replay leaves the full run's report
DEFAULT_TIMEOUT_SECONDS = 10.0


@dataclass(frozen=True, kw_only=True)
class RunOptions:
    """What the user asked for. `RunConfig` resolves the names and reads the files."""

    backend_names: tuple[str, ...] = ()  # backends or families; empty selects all
    tier_name: str = "smoke"
    model_names: tuple[str, ...] = ()
    golden_directories: tuple[str, ...] = ()
    required_names: tuple[str, ...] = ()
    ggml_libraries: tuple[str, ...] = ()  # each is DIR or LABEL=DIR
    expectations_path: Path | None = None
    baseline_path: Path | None = None
    budgets_path: Path | None = None
    requires_real_time: bool = False
    requires_gpu: bool = False
    skips_timing: bool = False
    watchdog_seconds: float | None = None  # None selects the default for the kind of device
    timeout_seconds: float = DEFAULT_TIMEOUT_SECONDS
    output_directory: Path | None = None
    project_directory: Path | None = None  # also searched for a `module:BACKEND`; default: the current one
