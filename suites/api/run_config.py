"""Resolves a run's options into backends, goldens, cases and the user's rule files."""

import os
import shlex
import subprocess
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from pkgutil import resolve_name

from ttsconform.fixtures.errors import InputError
from ttsconform.golden.format import Manifest
from ttsconform.golden.store import Golden, goldens_for, open_golden
from ttsconform.runners.backends import Backend
from ttsconform.runners.registry import list_backends, select_backends
from ttsconform.suites.api.conformance_run import ConformanceRun
from ttsconform.suites.api.module_backends import load_module_backends
from ttsconform.suites.cases.case_types import Case
from ttsconform.suites.cases.catalog import generate_cases, remove_duplicate_shared_cases
from ttsconform.suites.cases.tiers import TIERS, Tier
from ttsconform.suites.results.budgets import read_budgets
from ttsconform.suites.results.expectations import ExpectationIndex, read_expectations
from ttsconform.suites.results.file_names import RESULTS_FILE_NAME
from ttsconform.suites.results.reader import read_run, resolve_results_path
from ttsconform.suites.results.schema import GoldenInfo, Result, Run
from ttsconform.suites.run_options import (
    DEFAULT_OUTPUT_DIRECTORY,
    DEFAULT_TIMEOUT_SECONDS,
    REPLAY_OUTPUT_DIRECTORY,
    RunOptions,
)
from ttsconform.suites.scenarios.catalog import generate_scenario_cases

PER_FRAME_ROLES = ("decode_step", "code_predictor", "vocoder")


def collect_cases(goldens: Sequence[Golden], tier: Tier) -> list[Case]:
    """Return the tier's cases. Each golden's ops precede its stages, so that a hanging op is known first."""
    cases = []
    for golden in goldens:
        if native := golden.manifest.native:
            # Imported on use: a format's reader may need an optional package.
            golden_cases = resolve_name(f"ttsconform.suites.native.{native.format}:generate_cases")(
                golden, tier
            )
        else:
            golden_cases = [*generate_cases(golden, tier), *generate_scenario_cases(golden, tier)]
        cases += sorted(golden_cases, key=lambda case: case.op is None)
    return remove_duplicate_shared_cases(cases)


class RunConfig:
    """The resolved `options`. Raises InputError for a bad one, before it records any golden."""

    def __init__(self, options: RunOptions) -> None:
        self.options = options
        self.tier = TIERS[options.tier_name]
        if options.skips_timing and (options.requires_real_time or options.budgets_path):
            raise InputError("--no-timing checks no time: leave out --realtime and --budgets")
        expectations = read_expectations(options.expectations_path) if options.expectations_path else []
        self.expectations = ExpectationIndex(expectations)
        self.budgets = read_budgets(options.budgets_path.expanduser()) if options.budgets_path else []
        self.baseline = _read_baseline(options)
        module_backends = load_module_backends(
            (*options.backend_names, *options.required_names), options.project_directory or Path.cwd()
        )
        self._module_references = {backend.name: reference for reference, backend in module_backends.items()}
        all_backends = (*list_backends(options.ggml_libraries), *module_backends.values())
        known_backends = list({backend.name: backend for backend in all_backends}.values())
        backend_names, required_names = (
            [module_backends[name].name if name in module_backends else name for name in names]
            for names in (options.backend_names, options.required_names)
        )
        selected = _select_all_backends(backend_names, known_backends) or known_backends
        required = _select_all_backends(required_names, known_backends)
        self.backends = list({backend.name: backend for backend in (*selected, *required)}.values())
        self.offered_names = list(
            dict.fromkeys(backend.name for backend in (*known_backends, *self.backends))
        )
        self.selected_groups = _group_backend_names(backend_names, known_backends)
        self.required_groups = _group_backend_names(required_names, known_backends)
        self.goldens = [open_golden(Path(directory).expanduser()) for directory in options.golden_directories]
        if options.model_names or not options.golden_directories:
            self.goldens += goldens_for(options.tier_name, options.model_names)
        if len({golden.manifest.model for golden in self.goldens}) < len(self.goldens):
            raise InputError("two goldens are of one model, so their cases would share ids: run them apart")

    @cached_property
    def cases(self) -> list[Case]:
        return collect_cases(self.goldens, self.tier)

    def start_run(
        self, backends: Sequence[Backend] | None = None, lock_directory: Path | None = None
    ) -> ConformanceRun:
        """Create a run on `backends` (default: all that were selected), with the configured limits."""
        return ConformanceRun(
            self.backends if backends is None else backends,
            self.tier,
            timeout_seconds=self.options.timeout_seconds,
            watchdog_seconds=self.options.watchdog_seconds,
            budgets=self.budgets,
            skips_timing=self.options.skips_timing,
            lock_directory=lock_directory,
        )

    def is_required(self, backend_name: str, is_available: bool) -> bool:
        """Whether `--require` applies. Any one member satisfies a family, so its absent ones are exempt."""
        return any(
            backend_name in group and (is_available or len(group) == 1)
            for group in self.required_groups.values()
        )

    def describe_goldens(self) -> list[GoldenInfo]:
        """Return the goldens' entries of `results.json`."""
        return [_describe_golden(golden.manifest) for golden in self.goldens]

    def build_replay_command(self, result: Result, sibling_names: Sequence[str]) -> str:
        """Return the shell command that reruns one result, beside the backends that set its ceiling."""
        options = self.options
        argv = ["ttsconform", "run"]
        for name in (result.backend, *sibling_names):
            argv += ["--backend", self._module_references.get(name, name)]
        if options.tier_name != "smoke":
            argv += ["--tier", options.tier_name]
        directories_by_model = {
            golden.manifest.model: directory
            for directory, golden in zip(options.golden_directories, self.goldens, strict=False)
        }
        if result.model in directories_by_model:
            argv += ["--golden", directories_by_model[result.model]]
        elif options.model_names or options.tier_name != "smoke":
            argv += ["--model", result.model]
        if result.backend.startswith("ggml"):
            for library in options.ggml_libraries:
                argv += ["--ggml-lib", library]
        if options.budgets_path:
            argv += ["--budgets", str(options.budgets_path)]
        if options.skips_timing:
            argv.append("--no-timing")
        if options.watchdog_seconds:
            argv += ["--watchdog", f"{options.watchdog_seconds:g}"]
        if options.timeout_seconds != DEFAULT_TIMEOUT_SECONDS:
            argv += ["--deadline", f"{options.timeout_seconds:g}"]
        argv += ["--out", str(REPLAY_OUTPUT_DIRECTORY), "-k", result.id]
        return subprocess.list2cmdline(argv) if os.name == "nt" else shlex.join(argv)


def _select_all_backends(names: Sequence[str], known_backends: Sequence[Backend]) -> list[Backend]:
    return [backend for name in names for backend in select_backends(name, known_backends)]


def _group_backend_names(names: Sequence[str], known_backends: Sequence[Backend]) -> dict[str, list[str]]:
    """Return the names of the backends that each of `names`, which may be a family, stands for."""
    return {name: [backend.name for backend in select_backends(name, known_backends)] for name in names}


def _read_baseline(options: RunOptions) -> Run | None:
    if not options.baseline_path:
        return None
    baseline = read_run(options.baseline_path)
    output_path = (options.output_directory or DEFAULT_OUTPUT_DIRECTORY) / RESULTS_FILE_NAME
    if output_path.exists() and output_path.samefile(resolve_results_path(options.baseline_path)):
        raise InputError(f"this run would replace its baseline, {output_path}: choose another --out")
    job_backend_names = [backend.name for part in baseline.parts for backend in part.backends]
    if len(set(job_backend_names)) < len(job_backend_names):
        raise InputError(
            f"{options.baseline_path} merges jobs that share a backend: pass this job's own results"
        )
    return baseline


def _describe_golden(manifest: Manifest) -> GoldenInfo:
    node_counts = manifest.node_counts
    roles = manifest.stage_roles
    # A stage without a role may make speech, so `--realtime` cannot pass without its time.
    real_time_stages = [
        stage for stage in node_counts if stage not in roles or roles[stage] in PER_FRAME_ROLES
    ]
    return GoldenInfo(
        model=manifest.model,
        weights=manifest.weights,
        fingerprint=manifest.fingerprint,
        node_counts=node_counts,
        real_time_stages=real_time_stages if manifest.has_true_widths else [],
    )
