"""The case that compares an f16, int8 or optimized model with its original."""

from dataclasses import dataclass
from typing import override

import numpy as np
from onnx import helper

from ttsconform.fixtures.native.onnx.model import Feed, OnnxModel
from ttsconform.suites.checks.audio_distance import compute_spectral_distance
from ttsconform.suites.checks.tolerance import NON_FINITE_ERROR, compute_relative_error
from ttsconform.suites.checks.value_check import ValueCheckResult
from ttsconform.suites.execution.backend_context import BackendContext
from ttsconform.suites.execution.measurements import CaseMeasurements
from ttsconform.suites.execution.timing import time_first_run, time_warm_runs
from ttsconform.suites.native.onnx.case_base import OnnxCase, add_value_check
from ttsconform.suites.native.onnx.engine import Outputs
from ttsconform.suites.native.onnx.graph_check import GraphChecker, extract_audio_tracks, find_audio_name
from ttsconform.suites.native.onnx.node_sweep import NodeSweep
from ttsconform.suites.native.onnx.precision_advice import (
    find_sufficient_nodes,
    list_kept_node_candidates,
    measure_tensor_errors,
)
from ttsconform.suites.results.formatting import format_duration
from ttsconform.suites.results.schema import Accuracy

MAX_SPECTRAL_DISTANCE_DB = 3.0  # a factor of two in the power of an average band
MAX_RELATIVE_ERROR = 0.1  # of a model without an audio output
LISTED_ERROR_COUNT = 3


@dataclass(eq=False, kw_only=True)
class VariantCase(OnnxCase):
    """The model against `original`, on the feed at `feed_index`."""

    original: OnnxModel
    feed_index: int

    @override
    def execute(self, context: BackendContext, measurements: CaseMeasurements) -> None:
        checker = self.recording.get_checker(context, self.feed_index)
        original_feed = _convert_feed(checker.feed, self.original)
        original_sweep = NodeSweep(
            checker.engine, self.original, original_feed, checks_values=False
        ).run_nodes()
        runs = []
        for model, feed, sweep in (
            (self.original, original_feed, original_sweep),
            (checker.model, checker.feed, checker.sweep),
        ):
            measurements.current_workload = checker.engine.build_model_workload(model, [feed], sweep.nodes)
            timing = time_first_run(context, measurements.current_workload)
            outputs = context.supervisor.read()
            if not context.skips_timing:
                time_warm_runs(context, timing)
            runs.append((outputs, timing.warm_seconds))
        (original_outputs, original_seconds), (outputs, seconds) = runs
        expected = dict(zip(outputs, original_outputs.values(), strict=True))
        measurements.audio_tracks = extract_audio_tracks(expected, outputs)
        ratio, distance_text = _measure_distance(checker, outputs, expected)
        errors = measure_tensor_errors(self.original, original_sweep.trace, checker.sweep.trace)
        findings = [distance_text]
        if not context.skips_timing:
            findings.append(
                f"it takes {format_duration(seconds)}, and the original {format_duration(original_seconds)}"
            )
        largest_errors = sorted(errors, key=lambda entry: -entry.added_error)[:LISTED_ERROR_COUNT]
        if locations := [
            f"{entry.node_name} (+{entry.added_error:.2g})"
            for entry in largest_errors
            if entry.added_error > 0
        ]:
            findings.append(f"the relative error grows most at {', '.join(locations)}")
        checked_count = sum(value.size for value in outputs.values())
        value_check = ValueCheckResult(Accuracy(ratio, ratio, checked_count))
        value_check.layer_errors = [(entry.node_name, entry.error) for entry in errors]
        if ratio <= 1:
            value_check.diagnosis = "; ".join(findings)
        else:
            value_check.problem = "; ".join(findings)
            candidates = list_kept_node_candidates(self.original, errors)
            value_check.diagnosis = self._advise_on_nodes(checker, candidates, expected)
        add_value_check(measurements, value_check)

    def _advise_on_nodes(self, checker: GraphChecker, candidates: list[list[str]], expected: Outputs) -> str:
        distances = []

        def is_acceptable(outputs: Outputs) -> bool:
            distances.append(_measure_distance(checker, outputs, expected))
            return distances[-1][0] <= 1

        names = find_sufficient_nodes(checker, self.original, candidates, is_acceptable)
        if not names:
            return f"keeping the {len(candidates[-1])} nodes that add the most error in f32 does not fix it"
        return f"keep these {len(names)} nodes in f32, after which {distances[-1][1]}: {', '.join(names)}"


def _convert_feed(feed: Feed, original: OnnxModel) -> Feed:
    """Convert each input to the original's type: a converter may have made it f16."""
    element_types = {value.name: value.type.tensor_type.elem_type for value in original.proto.graph.input}
    return {
        name: value.astype(helper.tensor_dtype_to_np_dtype(element_types[name]))
        for name, value in feed.items()
        if name in element_types
    }


def _measure_distance(checker: GraphChecker, outputs: Outputs, expected: Outputs) -> tuple[float, str]:
    """Return the distance between two models' outputs as a fraction of its limit, and a description."""
    if name := find_audio_name(expected):
        distance = compute_spectral_distance(outputs[name], expected[name], checker.sample_rate)
        ratio = distance / MAX_SPECTRAL_DISTANCE_DB
        duration_change = outputs[name].size / expected[name].size - 1
        description = (
            f"the audio moves by {distance:.2g} dB (limit: {MAX_SPECTRAL_DISTANCE_DB:g}), "
            f"and its duration by {duration_change:+.1%}"
        )
        if not np.isfinite(outputs[name]).all():
            description = "the audio holds NaN or infinity"
    else:
        error = max(
            compute_relative_error(outputs[name] * 1.0, value.astype(np.float64))
            for name, value in expected.items()
        )
        ratio = error / MAX_RELATIVE_ERROR
        description = f"the outputs have a relative error of {error:.2g} (limit: {MAX_RELATIVE_ERROR:g})"
    return float(f"{min(ratio, NON_FINITE_ERROR):.4g}"), description
