"""Select and run the one case and backend on which `repro` and `bisect` work."""

import argparse
from dataclasses import replace
from typing import Any

from ttsconform.fixtures.errors import InputError
from ttsconform.runners.backends import Backend
from ttsconform.suites.api import RunConfig, RunOptions
from ttsconform.suites.cases.case_types import Case
from ttsconform.suites.plugin.options import add_options
from ttsconform.suites.results.schema import FAILING_VERDICTS, Result

# Each run with one of these verdicts may reset the GPU, and a desktop survives only a few resets.
DEVICE_RESET_VERDICTS = ("hang", "device-lost")
LATENCY_VERDICTS = ("slow", "would-hang")
RUN_FLAGS = ("--tier", "--model", "--golden", "--ggml-lib", "--budgets", "--watchdog", "--deadline")
MAX_LISTED_CASE_COUNT = 8


def add_target_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the case id, --backend and the RUN_FLAGS of `ttsconform run` to `parser`."""

    def add_run_option(flag: str, **settings: Any) -> None:
        if flag in RUN_FLAGS:
            parser.add_argument(flag, **settings)

    add_options(add_run_option)
    parser.add_argument("id", metavar="ID", help="the case's id, or a substring that matches only one case")
    parser.add_argument(
        "--backend",
        action="append",
        required=True,
        metavar="NAME",
        help="the backend that fails; repeat it to add the siblings that a `slow` is measured against",
    )


def find_case(options: RunOptions, id_substring: str) -> Case:
    """Return the only case whose id contains `id_substring`, ignoring letter case.

    The backends and libraries in `options` are not loaded, so this works while a build is broken.
    """
    cases = RunConfig(replace(options, backend_names=(), ggml_libraries=())).cases
    query = id_substring.strip().casefold()
    matches = [case for case in cases if query in case.id.casefold()]
    if not matches:
        raise InputError(
            f"no case of the {options.tier_name} tier has {id_substring!r} in its id; see --tier"
        )
    if len(matches) > 1:
        listing = "".join(f"\n  {case.id}" for case in matches[:MAX_LISTED_CASE_COUNT])
        raise InputError(f"{id_substring!r} matches {len(matches)} cases; name one, such as:{listing}")
    return matches[0]


class ReproTarget:
    """A case on the first backend of `options`. The other backends are its siblings in latency checks."""

    def __init__(self, options: RunOptions, case: Case) -> None:
        """Raise InputError if a backend name is a family, or if the backend cannot run `case`."""
        self.case = case
        self.config = RunConfig(options)
        self.backend: Backend = self.config.backends[0]
        if len(self.config.backends) > len(options.backend_names):
            names = ", ".join(backend.name for backend in self.config.backends)
            raise InputError(f"--backend must name one backend, and this selects {names}")
        if case.manifest.native:
            if not case.is_offered_by(self.backend):
                raise InputError(f"{self.backend.name} cannot run a {case.manifest.native.format} graph")
        elif case.weight_type not in self.backend.weight_types:
            raise InputError(f"{self.backend.name} does not support {case.weight_type} weights")
        if case.mode and case.mode not in self.backend.modes:
            raise InputError(f"{self.backend.name} has no mode {case.mode}")

    def run_case(self) -> Result:
        """Run the case in new workers, which inherit the current environment variables."""
        with self.config.start_run() as run:
            return run.run_case(self.backend.name, self.case)

    def build_replay_command(self, result: Result) -> str:
        """Return the `ttsconform run` command that gives `result` again."""
        sibling_names = [sibling.name for sibling in self.config.backends[1:]]
        return self.config.build_replay_command(result, sibling_names)


def require_failure(result: Result) -> None:
    """Raise InputError unless `result` has a failing verdict."""
    if result.verdict in FAILING_VERDICTS:
        return
    message = f"{result.id} does not fail on {result.backend}; its verdict is {result.verdict}"
    if result.message:
        message += f": {result.message}"
    raise InputError(message)
