"""Checks a run of the whole graph against the run in which each node was checked."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from math import prod, sqrt

import numpy as np
from onnx import TensorProto

from ttsconform.fixtures.native.onnx.model import Feed, OnnxModel
from ttsconform.fixtures.native.onnx.rewrites import add_outputs, coarsen_tensors
from ttsconform.fixtures.ops.encoding import Array
from ttsconform.fixtures.ops.oracle.generic import is_float_tensor
from ttsconform.fixtures.ops.precision import FORMATS
from ttsconform.suites.checks.audio_distance import WINDOW_SIZE, compute_spectral_distance
from ttsconform.suites.checks.tolerance import MAX_ERROR_SIGMAS, NON_FINITE_ERROR
from ttsconform.suites.checks.value_check import ValueCheckResult, check_output_shape
from ttsconform.suites.native.onnx.engine import DEFAULT_SETTINGS, OnnxEngine, Outputs, SessionSettings
from ttsconform.suites.native.onnx.node_check import EXACT_OPS, merge_value_checks
from ttsconform.suites.native.onnx.node_sweep import SweepResult
from ttsconform.suites.results.schema import Accuracy

MAX_RELATIVE_FLOOR = 0.01  # of the signal, whatever the contract and the node count
MAX_RELATIVE_BOUND = 0.2
SUM_BIT_COUNT = 4  # the mantissa bits that a sum of about 1,000 terms, or a library function, may lose
ARITHMETIC_OPS = frozenset(("Add", "Sub", "Mul", "Div", "Pow", "Sqrt"))
MAX_COARSENED_ARITHMETIC_SIZE = 2**16  # in f32; the sums dominate the error of larger tensors
SPECTRAL_FACTOR = 3.0


def find_audio_name(outputs: Mapping[str, Array]) -> str | None:
    """Return the name of the first output that is one long row of floats."""
    for name, value in outputs.items():
        if is_float_tensor(value) and value.size >= WINDOW_SIZE and value.size == max(value.shape):
            return name
    return None


def extract_audio_tracks(reference: Outputs, actual: Outputs) -> tuple[Array, Array] | None:
    """Return the audio of both runs, with silence for each non-finite sample; None if there is no audio."""
    name = find_audio_name(reference)
    if not name:
        return None
    reference_track, actual_track = (
        np.nan_to_num(run[name], posinf=0, neginf=0) for run in (reference, actual)
    )
    return reference_track, actual_track


@dataclass
class GraphChecker:
    """The reference for `model` on `feed`: the same engine, running the nodes as `sweep` checked them."""

    engine: OnnxEngine
    model: OnnxModel
    feed: Feed
    sweep: SweepResult
    sample_rate: int

    def run_model(
        self, settings: SessionSettings = DEFAULT_SETTINGS, model: OnnxModel | None = None
    ) -> Outputs:
        """Run the model, or a rewrite of it, in a new session."""
        workload = self.engine.build_model_workload(
            model or self.model, [self.feed], self.sweep.nodes, settings
        )
        return self.engine.run_workload(workload).outputs

    def check_outputs(
        self, outputs: Outputs, settings: SessionSettings = DEFAULT_SETTINGS
    ) -> ValueCheckResult:
        """Check the `outputs` of a session with `settings`. A pass has its method in `diagnosis`."""
        direct_check = self._compare_tensors(outputs, self.sweep.outputs, self.sweep.outputs)
        if not direct_check.problem:
            return direct_check
        pinned_names = self._list_pinned_names()
        if not pinned_names:
            return self._compare_tensors(outputs, self.sweep.outputs, self._coarse_outputs)
        element_types = self.sweep.trace.element_types
        exposing_model = add_outputs(self.model, {name: element_types[name] for name in pinned_names})
        tensors = self.run_model(settings, exposing_model)
        pinned = {name: tensors[name] for name in pinned_names}
        names = dict.fromkeys([*pinned_names, *self.model.output_names])
        reference = self.engine.run_unoptimized(self.model, self.feed, names, pinned)
        value_check = self._compare_tensors(tensors, reference, reference)
        if value_check.problem:
            coarse = self.engine.run_unoptimized(self._coarse_model, self.feed, names, pinned)
            value_check = self._compare_tensors(tensors, reference, coarse)
        amplifying_ops = ", ".join(sorted({self.sweep.trace.amplified_names[name] for name in pinned_names}))
        if value_check.problem:
            # An engine may keep f32 between f16 nodes. An additional output then changes the run.
            has_f16_pins = any(value.dtype == np.float16 for value in pinned.values())
            if has_f16_pins and not all(
                np.array_equal(value, tensors[name]) for name, value in outputs.items()
            ):
                return self.check_equivalence(outputs, self.sweep.outputs)
            return value_check
        # Additional outputs can prevent a fusion, so the run without them must agree too.
        equivalence_check = self.check_equivalence(outputs, {name: tensors[name] for name in outputs})
        if equivalence_check.problem:
            return equivalence_check
        value_check.diagnosis = (
            f"what follows {len(pinned_names)} tensors was checked on the engine's own values of them, "
            f"because {amplifying_ops} amplify a rounding"
        )
        if equivalence_check.diagnosis:
            value_check.diagnosis += f"; without those outputs, {equivalence_check.diagnosis}"
        return value_check

    def check_equivalence(self, outputs: Outputs, expected: Outputs) -> ValueCheckResult:
        """Check that two runs differ by no more than roundings move this model's outputs."""
        direct_check = self._compare_tensors(outputs, expected, expected)
        if not direct_check.problem:
            return direct_check
        checks = []
        audio_name = find_audio_name(expected) if self._list_pinned_names() else None
        for name in expected:
            spread = (self.sweep.outputs[name], self._coarse_outputs[name])
            if name == audio_name:
                checks.append(self._compare_spectra(name, outputs[name], expected[name], *spread))
            else:
                checks.append(self._compare_tensor(name, outputs[name], expected[name], *spread))
        return merge_value_checks(checks)

    def _list_pinned_names(self) -> list[str]:
        trace = self.sweep.trace
        return [name for name in trace.summaries if name in trace.amplified_names and name not in self.feed]

    @cached_property
    def _coarse_model(self) -> OnnxModel:
        """The model with each inexact result rounded about as coarsely as its contract allows."""
        roundings = {}
        for node, record in zip(self.model.nodes, self.sweep.records, strict=True):
            contract = record.contract
            roundoff = max(FORMATS[contract.operand].roundoff, FORMATS[contract.output].roundoff)
            bit_count = round(np.log2(roundoff / FORMATS["f32"].roundoff))
            for name in node.output:
                summary = self.sweep.trace.summaries.get(name)
                if not summary or summary.element_type not in (TensorProto.FLOAT, TensorProto.FLOAT16):
                    continue
                if name in self.sweep.trace.origins:  # the rounding would turn an infinity into NaN
                    continue
                if node.op_type not in EXACT_OPS:
                    roundings[name] = (summary.element_type, max(bit_count + 1, SUM_BIT_COUNT))
                elif node.op_type in ARITHMETIC_OPS and (
                    bit_count or prod(summary.shape) <= MAX_COARSENED_ARITHMETIC_SIZE
                ):
                    roundings[name] = (summary.element_type, bit_count + 1)
        return coarsen_tensors(self.model, roundings)

    @cached_property
    def _coarse_outputs(self) -> Outputs:
        return self.engine.run_unoptimized(self._coarse_model, self.feed, self.model.output_names, {})

    @cached_property
    def _relative_floor(self) -> float:
        """The relative error of a random walk of one rounding for each node."""
        records = self.sweep.records
        roundoff = max(FORMATS[record.contract.output].roundoff for record in records)
        return min(roundoff * sqrt(len(records)), MAX_RELATIVE_FLOOR / MAX_ERROR_SIGMAS)

    def _compare_tensors(self, actual: Outputs, reference: Outputs, coarse: Outputs) -> ValueCheckResult:
        checks = [
            self._compare_tensor(name, actual[name], expected, expected, coarse[name])
            for name, expected in reference.items()
        ]
        return next((check for check in checks if check.problem), None) or merge_value_checks(checks)

    def _compare_tensor(
        self, name: str, actual: Array, expected: Array, reference: Array, coarse: Array
    ) -> ValueCheckResult:
        """Limit the RMS and the peak of `actual - expected` by those of `coarse - reference`."""
        if shape_failure := check_output_shape(actual, expected.shape):
            shape_failure.problem = f"{name}: {shape_failure.problem}"
            return shape_failure
        errors = _measure_difference(actual, expected)
        limits = np.zeros(2)
        if is_float_tensor(expected):
            sizes = _measure_values(expected[np.isfinite(expected)])
            spreads = _measure_difference(coarse, reference) if coarse.shape == reference.shape else 0
            limits = MAX_ERROR_SIGMAS * np.fmax(spreads, self._relative_floor * sizes)
            limits = np.minimum(limits, MAX_RELATIVE_BOUND * sizes)
        rms_ratio, peak_ratio = _round_ratios(errors / (limits + FORMATS["f32"].smallest_normal))
        problem = ""
        if max(rms_ratio, peak_ratio) > 1:
            problem = (
                f"{name}: the RMS and peak errors are {errors[0]:.2g} and {errors[1]:.2g}, "
                f"and roundings explain {limits[0]:.2g} and {limits[1]:.2g}"
            )
        return ValueCheckResult(Accuracy(peak_ratio, rms_ratio, actual.size), problem)

    def _compare_spectra(
        self, name: str, actual: Array, expected: Array, reference: Array, coarse: Array
    ) -> ValueCheckResult:
        distance = compute_spectral_distance(actual, expected, self.sample_rate)
        limit = SPECTRAL_FACTOR * compute_spectral_distance(coarse, reference, self.sample_rate)
        limit = limit if np.isfinite(limit) else 0.0
        (ratio,) = _round_ratios([distance / (limit + FORMATS["f32"].smallest_normal)])
        description = (
            f"the spectrum of {name} differs by {distance:.2g} dB, and roundings explain {limit:.2g} dB"
        )
        accuracy = Accuracy(ratio, ratio, actual.size)
        return (
            ValueCheckResult(accuracy, description)
            if ratio > 1
            else ValueCheckResult(accuracy, "", description)
        )


def _measure_values(values: Array) -> Array:
    """Return the RMS and the peak."""
    values = values.astype(np.float64, copy=False).ravel()
    return np.array([sqrt(values @ values / max(values.size, 1)), np.abs(values).max(initial=0)])


def _measure_difference(actual: Array, expected: Array) -> Array:
    """Return the RMS and the peak of the difference, in which equal non-finite values count as 0."""
    with np.errstate(all="ignore"):
        is_equal = (actual == expected) | ((actual != actual) & (expected != expected))
        return _measure_values(np.where(is_equal, 0, np.subtract(actual, expected, dtype=np.float64)))


def _round_ratios(ratios: Iterable[float]) -> list[float]:
    return [float(f"{np.fmin(ratio, NON_FINITE_ERROR):.4g}") for ratio in ratios]
