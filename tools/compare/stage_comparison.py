"""Select the variant of a stage that a dump holds, and convert its tensor checks to results."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path

import numpy as np

from ttsconform.fixtures.errors import InputError
from ttsconform.fixtures.ops.encoding import Array
from ttsconform.fixtures.ops.graph import Graph, Spec
from ttsconform.golden.format import Recording
from ttsconform.golden.store import Golden
from ttsconform.suites.cases.workload import Workload, estimate_work
from ttsconform.suites.checks.dump_check import STORAGE_FORMATS, DumpChecker, TensorCheck
from ttsconform.suites.checks.dump_layouts import list_layout_candidates
from ttsconform.suites.results.schema import Result, Verdict
from ttsconform.tools.compare.dump_reader import DumpedTensor
from ttsconform.tools.compare.input_substitution import substitute_inputs
from ttsconform.tools.compare.name_mapping import NameMapping, get_input_names
from ttsconform.tools.compare.options import CompareOptions

CASE_KIND = "dump"
PREFILL_STAGE = "prefill"
MAX_ORACLE_FLOPS = 6e11  # about 120 frames of the true-width vocoder, for which the oracle needs several GB
MAX_LISTED_UPSTREAM_COUNT = 3
MAX_SIZE_RATIO = 64  # of a dumped tensor to the golden's, since the engine's run may be longer
ALWAYS_READ_BYTES = 2**26


@dataclass
class StageOutcome:
    """The results of comparing a dump with one variant of a stage."""

    results: list[Result] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    run_failures: list[str] = field(default_factory=list)  # failures besides those in `results`
    unrelated_tensor_count: int = 0

    @property
    def has_wrong_tensor(self) -> bool:
        """Whether any tensor is outside its bound."""
        return any(result.verdict == "wrong" for result in self.results)

    @property
    def distance(self) -> tuple[bool, int]:
        """A sort key that is lowest for the variant that is closest to the dump."""
        return self.has_wrong_tensor, self.unrelated_tensor_count


def group_stage_recordings(golden: Golden) -> dict[str, list[Recording]]:
    """Return the whole-stage recordings of `golden` by stage. Each is one variant of its stage."""
    recordings: dict[str, list[Recording]] = {}
    for recording in golden.manifest.recordings:
        if recording.op is None:
            recordings.setdefault(recording.stage, []).append(recording)
    return recordings


@dataclass(frozen=True, kw_only=True)
class StageComparator:
    """Compares the tensors of `dump` with the stages of `golden`."""

    golden: Golden
    dump: Mapping[str, DumpedTensor]
    backend_name: str
    options: CompareOptions
    scratch_directory: Path

    def build_result(
        self, stage: str, node_name: str, verdict: Verdict, message: str, op: str | None = None
    ) -> Result:
        """Return a result for the tensor `node_name`. `op` is given only for a tensor that was checked."""
        model = self.golden.manifest.model
        weight_type = self.options.precision.weight_type
        return Result(
            id="/".join((model, stage, op or "stage", node_name, CASE_KIND, weight_type)),
            backend=self.backend_name,
            model=model,
            stage=stage,
            op=op,
            verdict=verdict,
            kind=CASE_KIND,
            weight_type=weight_type,
            node_name=node_name,
            message=message,
        )

    def compare_stage(self, stage: str, mappings: Mapping[str, NameMapping]) -> StageOutcome:
        """Check the dump against each variant of `stage` whose shapes match it best, and return the closest.

        For the prefill, a variant that `--prefill` declares is returned even if another is closer.
        """
        variants = {recording.name: recording for recording in group_stage_recordings(self.golden)[stage]}
        first_variant = next(iter(variants.values()))
        tensors = {
            name: self._load_tensor(mapping, first_variant.graph.specs.get(name))
            for name, mapping in mappings.items()
        }
        input_names = {*get_input_names(first_variant.graph), *self.options.given_names}
        inputs = {name: tensors.pop(name) for name in mappings if name in input_names}
        workloads = {name: self._build_workload(recording, inputs) for name, recording in variants.items()}

        @cache
        def check_variant(name: str) -> StageOutcome:
            return self._check_variant(variants[name], workloads[name], tensors, mappings)

        mismatch_counts = {name: _count_shape_mismatches(workloads[name].graph, tensors) for name in variants}
        min_mismatch_count = min(mismatch_counts.values())
        candidates = [name for name in variants if mismatch_counts[name] == min_mismatch_count]
        min_distance = min(check_variant(name).distance for name in candidates)
        closest = [name for name in candidates if check_variant(name).distance == min_distance]

        expected_mode = self.options.prefill_mode
        if stage == PREFILL_STAGE and expected_mode in variants:
            outcome = check_variant(expected_mode)
        else:
            outcome = check_variant(closest[0])
        for name in inputs:
            outcome.notes.append(f"{mappings[name].dump_name} is taken as the input {name}, and not checked")
        if stage == PREFILL_STAGE:
            is_mode_detected = len(closest) == 1 and len(variants) > 1
            _record_prefill_mode(outcome, closest[0] if is_mode_detected else None, expected_mode)
        return outcome

    def _load_tensor(self, mapping: NameMapping, spec: Spec | None) -> Array:
        """Return the mapped values. Refuse, without reading it, a tensor far larger than `spec`."""
        tensor = self.dump[mapping.dump_name]
        max_bytes = max(ALWAYS_READ_BYTES, MAX_SIZE_RATIO * spec.nbytes if spec else 0)
        if tensor.nbytes > max_bytes:
            raise InputError(
                f"{mapping.dump_name} in {tensor.path} has {tensor.nbytes:,} bytes, over the limit of "
                f"{max_bytes:,} for the golden's {spec or 'input'}: "
                "it has the wrong shape, or the run is too long"
            )
        return mapping.select_values(tensor.load_values())

    def _build_workload(self, recording: Recording, inputs: Mapping[str, Array]) -> Workload:
        sources = {name: self.golden.get_source(key) for name, key in recording.tensors.items()}
        workload = Workload(recording.graph, sources)
        if not inputs:
            return workload
        return substitute_inputs(workload, inputs, self.scratch_directory)

    def _check_variant(
        self,
        recording: Recording,
        workload: Workload,
        tensors: Mapping[str, Array],
        mappings: Mapping[str, NameMapping],
    ) -> StageOutcome:
        stage = recording.stage
        graph = workload.graph
        node_tensors = {node.output: tensors[node.output] for node in graph.nodes if node.output in tensors}
        if node_tensors and estimate_work(graph) > max(MAX_ORACLE_FLOPS, estimate_work(recording.graph)):
            message = f"the dump's {stage} is too long for the float64 oracle: dump a shorter run"
            result = self.build_result(stage, recording.name, "too-large", message)
            return StageOutcome(results=[result], run_failures=[message])
        checker = DumpChecker(
            workload=workload,
            dumped_tensors=node_tensors,
            output_kinds=recording.output_kinds,
            get_contract=self.options.precision.get_contract,
            weight_type=self.options.precision.weight_type,
        )
        with np.errstate(all="ignore"):  # a dump may hold any value
            outcome = self._collect_results(stage, checker, mappings)
        for name in sorted(tensors.keys() - node_tensors.keys()):
            message = f"{mappings[name].dump_name} comes before a tensor that is taken as given"
            outcome.results.append(self.build_result(stage, name, "not-run", message))
        return outcome

    def _collect_results(
        self, stage: str, checker: DumpChecker, mappings: Mapping[str, NameMapping]
    ) -> StageOutcome:
        outcome = StageOutcome()
        first_wrong_name = ""
        layer_errors = []
        for check in checker.check_tensors():
            name = check.node.output
            dumped = checker.dumped_tensors[name]
            message = _format_check_message(check, mappings[name].dump_name, dumped)
            result = self.build_result(stage, name, check.verdict, message, op=check.node.op)
            result.accuracy = check.comparison.accuracy
            result.contract = str(check.contract)
            result.shapes = f"{dumped.dtype.name}{list(dumped.shape)}"
            if result.verdict == "wrong":
                # Over many nodes, a lower precision's bound is wide enough to hold a logic fault too.
                tries_other_contracts = check.has_known_inputs and not first_wrong_name
                pattern = checker.diagnose_tensor(check, tries_other_contracts=tries_other_contracts)
                clauses = (pattern, *_describe_fault_location(check, first_wrong_name))
                result.diagnosis = "; ".join(filter(None, clauses))
                first_wrong_name = first_wrong_name or name
            elif result.verdict == "not-run":
                outcome.run_failures.append(message)
            if check.is_unrelated:
                outcome.unrelated_tensor_count += 1
            outcome.results.append(result)
            layer_errors.append((name, check.relative_error))
        if layer_errors:
            outcome.results[-1].layers = layer_errors
        return outcome


def _record_prefill_mode(outcome: StageOutcome, detected_mode: str | None, expected_mode: str | None) -> None:
    """Add the detected mode to `outcome`: as a note, or as a failure if it is not `expected_mode`."""
    if not detected_mode:
        note = "the dump fits neither mode" if outcome.has_wrong_tensor else "the dump fits both modes"
        outcome.notes.append(note)
        if expected_mode:
            outcome.run_failures.append(f"--prefill {expected_mode} could not be checked: {note}")
    elif expected_mode in (None, detected_mode):
        outcome.notes.append(f"the dump was made in {detected_mode} mode")
    else:
        message = f"the dump was made in {detected_mode} mode, not {expected_mode}"
        outcome.run_failures.append(message)
        for result in outcome.results:
            result.diagnosis = message if result.verdict == "wrong" else ""


def _count_shape_mismatches(graph: Graph, tensors: Mapping[str, Array]) -> int:
    return sum(
        name in graph.specs and not list_layout_candidates(values, graph.specs[name].shape)
        for name, values in tensors.items()
    )


def _format_check_message(check: TensorCheck, dump_name: str, dumped: Array) -> str:
    layout_description = check.layout.description if check.layout else ""
    if check.verdict == "not-run":
        return (
            f"{dump_name} is ambiguous: it is correct only when {layout_description}, which its shape "
            f"{list(dumped.shape)} does not show, so this is a layout or a fault. If it is a layout, "
            "declare it: with .T in the map, or by dumping it in the golden's axis order"
        )
    labels = [dump_name]
    if layout_description:
        labels.append(layout_description)
    if dumped.dtype.name in STORAGE_FORMATS:
        labels.append(f"stored as {STORAGE_FORMATS[dumped.dtype.name]}")
    accuracy = check.comparison.accuracy
    summary = check.comparison.problem or f"at most {max(accuracy.worst, accuracy.rms):.2g} of its bound"
    return f"{', '.join(labels)}: {summary}"


def _describe_fault_location(check: TensorCheck, earlier_wrong_name: str) -> Iterator[str]:
    """Yield the diagnosis clauses that say which part of the graph can have caused a failed `check`."""
    is_localized = check.layout is not None and check.has_known_inputs
    if is_localized:
        yield f"its inputs are known, so the fault is in this {check.node.op}"
    elif check.layout:
        start = " and ".join(check.upstream_names[-MAX_LISTED_UPSTREAM_COUNT:]) or "the inputs"
        yield f"the fault lies between {start} and here"
    if earlier_wrong_name and not is_localized:
        yield f"it may only follow from {earlier_wrong_name}"
    elif not check.upstream_names and check.is_unrelated:
        yield "or the engine had other weights, text, voice or codes (see `record --inputs` and --given)"
