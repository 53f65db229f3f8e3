"""Looks for false alarms on real backends: runs the value checks over many weight seeds, with no timing.

    python benchmarks/false_alarms.py --backend torch-cpu                # the smoke tier's cases, 20 seeds
    python benchmarks/false_alarms.py --backend torch-cpu --golden DIR   # trained weights, unchanged

Seed 0 is the suite as users run it. Each other seed regenerates all weights and seeded inputs, keeps the
recorded activations, and uses the next point of each length sweep. A `wrong` makes the exit status 1.
"""

import argparse
import sys
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import msgspec

from ttsconform.fixtures.ops.precision import Contract
from ttsconform.fixtures.ops.seeding import create_seeded_sources
from ttsconform.fixtures.ops.sources import Seeded
from ttsconform.golden.store import goldens_for, open_golden
from ttsconform.runners.isolation.process import WorkerFailure
from ttsconform.runners.registry import list_backends, select_backends
from ttsconform.suites.cases.case_types import Case, ReplayCase
from ttsconform.suites.cases.catalog import generate_cases
from ttsconform.suites.cases.ramp_steps import has_size_ramp, list_ramp_steps
from ttsconform.suites.cases.tiers import ALL_WEIGHT_TYPES, TIERS
from ttsconform.suites.cases.workload import Workload, compute_signature, estimate_work
from ttsconform.suites.checks.value_check import ValueCheckResult, check_case_outputs, find_first_wrong_node
from ttsconform.suites.execution.backend_context import BackendContext
from ttsconform.suites.execution.cpu_load import CpuLoadMonitor
from ttsconform.suites.execution.size_ramp import ramp_up_workload
from ttsconform.suites.plugin.options import add_ggml_option

TIMEOUT_SECONDS = 60.0
MAX_KERNEL_SECONDS = 1.0
LARGE_WEIGHT_BYTES = 2**25
LARGE_CASE_SEED_INTERVAL = 5  # a case with at least LARGE_WEIGHT_BYTES runs on every fifth seed


def reseed_workload(workload: Workload, seed: int) -> Workload:
    """Return `workload` with its weights and seeded inputs regenerated from `seed`."""
    sources = create_seeded_sources(workload.graph, seed)
    for name, source in workload.explicit_sources.items():
        if isinstance(source, Seeded):
            sources[name] = msgspec.structs.replace(source, seed=source.seed + 1000 * seed)
        elif name not in workload.graph.weights:
            sources[name] = source
    return Workload(workload.graph, sources)


def generate_workloads(cases: list[Case], seed: int, max_flops: float) -> Iterator[tuple[Case, Workload]]:
    """Yield one workload of each case for `seed`. Only a sweep's first point may exceed `max_flops`."""
    for case in cases:
        shortest, *longer = case.workloads
        candidates = [
            shortest,
            *(workload for workload in longer if estimate_work(workload.graph) <= max_flops),
        ]
        workload = candidates[seed % len(candidates)]
        if seed % LARGE_CASE_SEED_INTERVAL == 0 or workload.graph.weight_bytes < LARGE_WEIGHT_BYTES:
            yield case, reseed_workload(workload, seed) if seed else workload


class BackendChecker:
    """Checks workloads on one backend, counting verdicts and tracking how close passes come to the limits."""

    def __init__(self, context: BackendContext) -> None:
        self.context = context
        self.verdict_counts = Counter[str]()
        # For each group of cases, the worst element and the RMS, as fractions of their limits.
        self._max_error_ratios: dict[str, tuple[float, float]] = defaultdict(lambda: (0.0, 0.0))
        self._is_safe_by_signature: dict[bytes, bool] = {}

    def check_workload(self, case: Case, workload: Workload, seed: int) -> None:
        """Run `workload`, count its verdict, and print any failure."""
        verdict, message = self._determine_verdict(case, workload)
        self.verdict_counts[verdict] += 1
        if message:
            print(f"{verdict}: {self.context.backend.name}, seed {seed}, {case.id}: {message}", flush=True)

    def print_summary(self, title: str, group_count: int) -> None:
        """Print the verdict counts, and the `group_count` groups of cases that came closest to a limit."""
        print(f"{self.context.backend.name}, {title}: {dict(self.verdict_counts)}")
        groups = sorted(self._max_error_ratios.items(), key=lambda item: -max(item[1]))
        for group, (worst, rms) in groups[:group_count]:
            print(f"    fraction of the limits, worst element {worst:.2f} and RMS {rms:.2f}: {group}")
        sys.stdout.flush()

    def _is_safe_to_run(self, workload: Workload) -> bool:
        if not self.context.watchdog_seconds:
            return True
        for node in filter(has_size_ramp, workload.graph.nodes):
            graph = workload.graph.extract_node(node)
            signature = compute_signature(graph)
            if signature not in self._is_safe_by_signature:
                predicted_timeout = ramp_up_workload(self.context, list_ramp_steps(graph), MAX_KERNEL_SECONDS)
                self._is_safe_by_signature[signature] = predicted_timeout is None
            if not self._is_safe_by_signature[signature]:
                return False
        return True

    def _determine_verdict(self, case: Case, workload: Workload) -> tuple[str, str]:
        supervisor = self.context.supervisor
        try:
            if not self._is_safe_to_run(workload):
                return "would-hang", ""
            contracts = supervisor.load(workload.graph, workload.sources)
            supervisor.run()
            outputs = supervisor.read()
        except WorkerFailure as failure:
            message = "" if failure.verdict == "unsupported" else str(failure)
            return failure.verdict, message
        result = check_case_outputs(case, workload, contracts, outputs)
        if result.problem:
            return self._classify_mismatch(case, workload, contracts, result)
        group = f"{case.op} under {contracts[0]}" if case.op else f"{case.stage} in {case.weight_type}"
        worst, rms = self._max_error_ratios[group]
        self._max_error_ratios[group] = (max(worst, result.accuracy.worst), max(rms, result.accuracy.rms))
        return "pass", ""

    def _classify_mismatch(
        self, case: Case, workload: Workload, contracts: Sequence[Contract], result: ValueCheckResult
    ) -> tuple[str, str]:
        range_overflow = result.range_overflow
        diagnosis = result.diagnosis
        if not case.op:
            supervisor = self.context.supervisor
            all_outputs = tuple(name for node in workload.graph.nodes for name in node.outputs)
            supervisor.load(msgspec.structs.replace(workload.graph, outputs=all_outputs), workload.sources)
            supervisor.run()
            if wrong_node := find_first_wrong_node(workload, contracts, supervisor.read()):
                node, node_result = wrong_node
                range_overflow = node_result.range_overflow
                diagnosis = f"the first wrong node is {node.output}: {node_result.diagnosis}"
        if range_overflow:
            return "too-large", ""
        return "wrong", f"{result.problem}; {diagnosis}"


def parse_arguments() -> argparse.Namespace:
    """Parse the command line."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--backend", action="append", required=True)
    parser.add_argument("--golden", action="append", default=[], type=Path)
    parser.add_argument("--seeds", nargs=2, type=int, default=(0, 20), metavar=("FIRST", "STOP"))
    parser.add_argument("--flops", type=float, default=5e8, help="the maximum work of a length sweep's point")
    parser.add_argument("--careful", action="store_true", help="skip kernels of over 1 s on a CPU too")
    parser.add_argument("-k", default="", help="only the cases whose id contains this text")
    add_ggml_option(parser.add_argument)
    return parser.parse_args()


def main() -> int:
    """Check every seed on every backend. Return 1 if a backend has a `wrong`, or no `pass`."""
    arguments = parse_arguments()
    tier = replace(TIERS["smoke"], weight_types=ALL_WEIGHT_TYPES)
    goldens = [open_golden(directory) for directory in arguments.golden] or goldens_for("smoke", [])
    cases = [case for golden in goldens for case in generate_cases(golden, tier) if arguments.k in case.id]
    seeds = range(*arguments.seeds)
    if arguments.golden:
        cases = [case for case in cases if isinstance(case, ReplayCase)]
        seeds = range(1)
    known_backends = list_backends(arguments.ggml_lib)
    watchdog_seconds = MAX_KERNEL_SECONDS if arguments.careful else None
    checkers = [
        BackendChecker(BackendContext(backend, [], CpuLoadMonitor(), TIMEOUT_SECONDS, watchdog_seconds))
        for name in arguments.backend
        for backend in select_backends(name, known_backends)
    ]
    for seed in seeds:
        for case, workload in generate_workloads(cases, seed, arguments.flops):
            for checker in checkers:
                if case.weight_type in checker.context.backend.weight_types:
                    checker.check_workload(case, workload, seed)
        for checker in checkers:
            checker.print_summary(f"to seed {seed}", group_count=8 if seed == seeds[-1] else 1)
    return int(any(each.verdict_counts["wrong"] or not each.verdict_counts["pass"] for each in checkers))


if __name__ == "__main__":
    sys.exit(main())
