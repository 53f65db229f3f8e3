"""The suite as a library: pytest, every command and users' own tests run cases through it."""

from ttsconform.suites.api.conformance_run import ConformanceRun
from ttsconform.suites.api.kernel_check import assert_conforms
from ttsconform.suites.api.run_config import RunConfig, collect_cases
from ttsconform.suites.run_options import RunOptions

__all__ = ["ConformanceRun", "RunConfig", "RunOptions", "assert_conforms", "collect_cases"]
