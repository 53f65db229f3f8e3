"""Search for the smallest graph to which the suite still gives the verdict of a failure."""

from dataclasses import replace
from math import sqrt
from typing import NamedTuple

from ttsconform.fixtures.errors import InputError
from ttsconform.fixtures.ops.graph import Graph
from ttsconform.fixtures.ops.resizing import get_axis_sizes, get_axis_step, resize_axis
from ttsconform.fixtures.ops.schemas import Axis
from ttsconform.fixtures.ops.sources import Given, Stored
from ttsconform.suites.api import ConformanceRun
from ttsconform.suites.cases.case_types import Case
from ttsconform.suites.cases.workload import Workload, compute_signature, estimate_work
from ttsconform.suites.checks.growth import GrowthPoint, find_superlinear_points
from ttsconform.suites.checks.roofline import compute_cold_ceiling
from ttsconform.suites.execution.native_case import NativeCase
from ttsconform.suites.results.formatting import format_duration
from ttsconform.suites.results.schema import Result, SweepPoint
from ttsconform.tools.repro.target import DEVICE_RESET_VERDICTS, LATENCY_VERDICTS

# A time just over its ceiling would fail on one run and pass on the next.
CEILING_MARGIN_FACTOR = 3


class TimeLimit(NamedTuple):
    """The time above which a script reports a latency failure, and the reason for that value."""

    milliseconds: float
    reason: str = "its ceiling"
    is_for_first_run: bool = False


class Failure(NamedTuple):
    """A failing workload, with its result and the case that determines how its values are checked."""

    case: Case
    workload: Workload
    result: Result
    time_limit: TimeLimit | None = None  # only for a latency failure

    @property
    def has_model_data(self) -> bool:
        """Whether the workload holds weights or activations of a model that is not seeded."""
        is_recorded = any(isinstance(source, Stored | Given) for source in self.workload.sources.values())
        return self.case.manifest.weights != "seeded" and (is_recorded or isinstance(self.case, NativeCase))


class _Measurement(NamedTuple):
    """A workload, with the sweep point or the result that holds its times."""

    workload: Workload
    times: SweepPoint | Result


class Shrinker:
    """Shrinks the failure `original` of `case`. Each size goes through `run`, so the watchdog guards it."""

    def __init__(self, run: ConformanceRun, case: Case, original: Result) -> None:
        self._run = run
        self._case = case
        self._original = original

    def find_smallest_failure(self) -> Failure:
        """Return the smallest failure found. Raise InputError if a latency failure has no safe size."""
        failure = Failure(self._case, self._get_failing_workload(), self._original)
        if self._original.verdict in LATENCY_VERDICTS:
            return self._shrink_latency_failure(failure.workload)
        if self._original.verdict in DEVICE_RESET_VERDICTS or isinstance(self._case, NativeCase):
            return failure
        if not self._case.op:
            failure = self._find_failing_node(failure.workload) or failure
        if len(failure.workload.graph.nodes) == 1:
            if failure.has_model_data:
                failure = self._reproduce_failure(Workload(failure.workload.graph)) or failure
            for axis in get_axis_sizes(failure.workload.graph):
                failure = self._shrink_axis(failure, axis)
        return failure

    def _get_failing_workload(self) -> Workload:
        """Return the workload at which the original run stopped."""
        index = sum(point.state == "measured" for point in self._original.sweep_points)
        # A sweep point with wrong values has been measured; one that killed the worker has not.
        if self._original.verdict == "wrong":
            index = max(index - 1, 0)
        workloads = self._case.workloads
        return workloads[min(index, len(workloads) - 1)]

    def _run_node(self, workload: Workload) -> tuple[Case, Result]:
        """Run the one-node `workload` as a case of its own, with every output element checked."""
        node = workload.graph.nodes[0]
        case = replace(
            self._case,
            op=node.op,
            node_name=node.output,
            kind="shrunk",
            samples_output=False,
            build_workloads=lambda: [workload],
        )
        return case, self._run.run_case(self._original.backend, case)

    def _reproduce_failure(self, workload: Workload) -> Failure | None:
        """Run the one-node `workload`, and return its failure if it has the original verdict."""
        case, result = self._run_node(workload)
        if result.verdict != self._original.verdict:
            return None
        return Failure(case, workload, result)

    def _list_candidate_nodes(self, stage: Workload) -> list[Workload]:
        """Return a one-node workload for each signature in `stage`; only for the failing op, if known."""
        graphs_by_signature = {}
        for node in stage.graph.nodes:
            if self._original.failing_op in (None, node.op):
                graph = stage.graph.extract_node(node)
                graphs_by_signature[compute_signature(graph)] = graph
        return [_derive_workload(stage, graph) for graph in graphs_by_signature.values()]

    def _find_failing_node(self, stage: Workload) -> Failure | None:
        for workload in self._list_candidate_nodes(stage):
            if failure := self._reproduce_failure(workload):
                return failure
        return None

    def _shrink_axis(self, failure: Failure, axis: Axis) -> Failure:
        """Try the unaligned sizes 1, 2, 3, 5, 9... of `axis` until one fails, then bisect the gap below it.

        Sizes are counted in steps, because quantized rows consist of whole blocks.
        """
        workload = failure.workload
        step = get_axis_step(workload.graph, axis)
        passing_size = 0
        failing_size = get_axis_sizes(workload.graph)[axis] // step
        while passing_size + 1 < failing_size:
            next_unaligned_size = max(2 * passing_size - 1, passing_size + 1)
            size = min(next_unaligned_size, (passing_size + failing_size) // 2)
            graph = resize_axis(workload.graph, axis, size * step)
            smaller_failure = self._reproduce_failure(_derive_workload(workload, graph)) if graph else None
            if smaller_failure:
                failure = smaller_failure
                failing_size = size
            else:
                passing_size = size
        return failure

    def _shrink_latency_failure(self, last_workload: Workload) -> Failure:
        if failure := self._find_superlinear_failure():
            return failure
        measurements = self._list_measurements(last_workload)
        ceiling_failure = self._find_ceiling_failure(measurements)
        if ceiling_failure:
            workload = ceiling_failure.workload
        elif failure := self._find_first_run_failure(measurements):
            return failure
        else:
            workload = self._case.workloads[-1]
        if node_workload := self._select_node_to_time(workload):
            failure = self._find_smallest_slow_size(node_workload)
        failure = failure or ceiling_failure
        if not failure:
            raise InputError(
                f"no size of {self._original.id} that is safe to run is clearly over its ceiling"
            )
        return failure

    def _list_measurements(self, last_workload: Workload) -> list[_Measurement]:
        """Return the measured sweep points, or `last_workload` with the result's times if there are none."""
        measurements = [
            _Measurement(workload, point)
            for workload, point in zip(self._case.workloads, self._original.sweep_points, strict=False)
            if point.state == "measured"
        ]
        return measurements or [_Measurement(last_workload, self._original)]

    def _find_ceiling_failure(self, measurements: list[_Measurement]) -> Failure | None:
        """Return the longest measured workload whose warm time is over its ceiling."""
        for workload, times in reversed(measurements):
            if times.time_ms and times.ceiling_ms and times.time_ms > times.ceiling_ms:
                return Failure(self._case, workload, self._original, TimeLimit(times.ceiling_ms))
        return None

    def _find_first_run_failure(self, measurements: list[_Measurement]) -> Failure | None:
        """Return the shortest measured workload whose cold time is over its ceiling."""
        for workload, times in measurements:
            warm_seconds = (times.time_ms or 0) / 1e3
            ceiling = compute_cold_ceiling(warm_seconds, is_new_shape=workload is not self._case.workloads[0])
            limit = TimeLimit(ceiling.seconds * 1e3, ceiling.reason, is_for_first_run=True)
            if times.cold_ms and times.cold_ms > limit.milliseconds:
                return Failure(self._case, workload, self._original, limit)
        return None

    def _find_superlinear_failure(self) -> Failure | None:
        """Return the sweep point whose time grew faster than its work, unshrunk: it needs its length."""
        workloads = {workload.length: workload for workload in self._case.workloads}
        points = [
            GrowthPoint(point.length, estimate_work(workloads[point.length].graph), point.time_ms / 1e3)
            for point in self._original.sweep_points
            if point.state == "measured" and point.time_ms
        ]
        superlinear_points = find_superlinear_points(points)
        if not superlinear_points:
            return None
        first = superlinear_points[0]
        last = superlinear_points[-1]
        # The limit is the geometric mean of the measured time and the time that linear growth would give.
        linear_seconds = first.seconds * last.work / first.work
        limit_seconds = sqrt(last.seconds * linear_seconds)
        reason = f"it took {format_duration(first.seconds)} for {first.work / last.work:.0%} of this work"
        limit = TimeLimit(limit_seconds * 1e3, reason)
        return Failure(self._case, workloads[last.length], self._original, limit)

    def _select_node_to_time(self, workload: Workload) -> Workload | None:
        """Return an op's own `workload`, or the node of a stage's failing op that has the most work."""
        if self._case.op:
            return workload
        if not self._original.failing_op or isinstance(self._case, NativeCase):
            return None
        candidates = self._list_candidate_nodes(workload)
        return max(candidates, key=lambda candidate: estimate_work(candidate.graph), default=None)

    def _find_smallest_slow_size(self, full_workload: Workload) -> Failure | None:
        """Time increasing sizes of `full_workload`, so that no size above a clearly slow one is run."""
        failure = None
        for graph in self._list_increasing_sizes(full_workload):
            workload = _derive_workload(full_workload, graph)
            case, result = self._run_node(workload)
            if result.verdict in LATENCY_VERDICTS and not result.time_ms:
                break
            # On a busy machine every safe size may be `noisy`. The largest one is then reported.
            if result.verdict in ("slow", "noisy") and result.time_ms and result.ceiling_ms:
                if result.time_ms > result.ceiling_ms:
                    failure = Failure(case, workload, result, TimeLimit(result.ceiling_ms))
                if result.verdict == "slow" and result.time_ms > CEILING_MARGIN_FACTOR * result.ceiling_ms:
                    break
        return failure

    def _list_increasing_sizes(self, workload: Workload) -> list[Graph]:
        if isinstance(self._case, NativeCase):
            smaller_graphs = [step for ramp in self._case.list_size_ramps(workload) for step in ramp[:-1]]
            return [*smaller_graphs, workload.graph]
        graphs = [workload.graph]
        while half := _halve_graph(graphs[0]):
            graphs.insert(0, half)
        return graphs


def _derive_workload(workload: Workload, graph: Graph) -> Workload:
    """Return `graph` with the sources of `workload`. A smaller tensor takes its source's first values."""
    sources = {name: workload.sources[name] for name in graph.leaves if name in workload.sources}
    return Workload(graph, sources)


def _halve_graph(graph: Graph) -> Graph | None:
    """Halve the length if possible, or else the largest channel count, as the suite's size ramp does."""
    sizes = get_axis_sizes(graph)
    for axis in sorted(sizes, key=lambda axis: (axis != Axis.LENGTH, -sizes[axis])):
        step = get_axis_step(graph, axis)
        half_size = sizes[axis] // step // 2 * step
        if half_size and (half := resize_axis(graph, axis, half_size)):
            return half
    return None
