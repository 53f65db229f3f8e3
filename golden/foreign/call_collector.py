"""Collects a foreign model's calls, and writes them as a golden."""

import re
import unicodedata
from collections import Counter
from collections.abc import Container, Hashable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ttsconform.fixtures.errors import InputError
from ttsconform.fixtures.ops.encoding import Array
from ttsconform.fixtures.ops.graph import Graph, Node, Spec
from ttsconform.fixtures.ops.oracle import evaluate_node
from ttsconform.fixtures.ops.precision import Contract
from ttsconform.fixtures.ops.schemas import INDEX_INPUTS, WEIGHT_INPUTS
from ttsconform.golden.fingerprint import compute_fingerprint
from ttsconform.golden.foreign.canonical_calls import CanonicalCall, UnsupportedCallError, require_support
from ttsconform.golden.foreign.coverage import Coverage
from ttsconform.golden.foreign.graph_template import build_template_from_ops
from ttsconform.golden.format import FORMAT_VERSION, Manifest, Recording
from ttsconform.golden.recording.staging import create_staging_directory
from ttsconform.golden.recording.writer import GoldenWriter

STAGE_NAME = "forward"
MAX_MAGNITUDE = 1e30  # masks hold the lowest f32 or infinity, where no tolerance is meaningful
# Relative to the output's peak. It admits a model in bf16; a mistranslated call has a far larger error.
MAX_TRANSLATION_ERROR = 0.05
COMPARED_POSITION_COUNT = 5


class _CollectedCall(NamedTuple):
    peak_activation: float  # the largest magnitude among the input and output activations
    node_name: str
    call: CanonicalCall


class CallCollector:
    """Keeps, for each signature, only the call with the largest activation, which bounds memory use."""

    def __init__(self) -> None:
        self.coverage = Coverage()
        self._calls: dict[Hashable, _CollectedCall] = {}
        self._call_counts: Counter[Hashable] = Counter()

    def add_unsupported_call(self, op_name: str, flops: int | None, reason: str = "") -> None:
        """Count a call of the framework's op `op_name` as uncovered. `flops` is None if it is unknown."""
        if flops is None:
            self.coverage.unknown_flop_calls[op_name] += 1
        else:
            label = f"{op_name} ({reason})" if reason else op_name
            self.coverage.uncovered.add_call(label, flops)

    def add_call(self, op_name: str, flops: int, node_name: str, call: CanonicalCall, output: Array) -> None:
        """Add a translated call that returned `output`. The arrays of `call` must not change afterwards."""
        signature = (call.op, *call.attrs.items(), *(values.shape for values in call.inputs))
        previous = self._calls.get(signature)
        try:
            peak_activation = _compute_peak_activation(call, output)
            if previous is None:
                _verify_translation(call, output)
        except UnsupportedCallError as error:
            self.add_unsupported_call(op_name, flops, str(error))
            return
        self.coverage.covered.add_call(op_name, flops)
        self._call_counts[signature] += 1
        if previous is None or peak_activation > previous.peak_activation:
            self._calls[signature] = _CollectedCall(peak_activation, node_name, call)

    def write_golden(self, model_name: str, directory: Path) -> None:
        """Write one op recording for each signature, and a graph template, into the empty `directory`."""
        if not self._calls:
            raise InputError(f"{model_name} made no call that an op schema covers. {self.coverage}")
        writer = GoldenWriter(directory)
        recordings = self._build_recordings(writer)
        writer.flush()
        manifest = Manifest(
            format=FORMAT_VERSION,
            model=model_name,
            weights="unknown",
            fingerprint=compute_fingerprint(model_name, writer.file_hashes.values()),
            # Only whole-stage recordings use these two values, and a foreign golden has none.
            sample_rate=1,
            frame_samples=1,
            files=writer.file_hashes,
            recordings=recordings,
            templates=(build_template_from_ops(STAGE_NAME, [recording.graph for recording in recordings]),),
            declared_true_widths=True,
            declared_stage_roles={},
            declared_node_counts={STAGE_NAME: self.coverage.call_count},
        )
        try:
            writer.save_manifest(manifest)
        except ValueError as error:
            raise InputError(f"{model_name} cannot be recorded: {error}") from error
        self.coverage.case_count = len(recordings)

    def _build_recordings(self, writer: GoldenWriter) -> tuple[Recording, ...]:
        recordings: dict[str, Recording] = {}
        for signature, (_, node_name, call) in self._calls.items():
            name = _choose_unique_name(sanitize_name(node_name), recordings)
            graph = _build_graph(call, name)
            tensor_keys = {
                input_name: writer.add_tensor(input_name, values)
                for input_name, values in zip(graph.nodes[0].inputs, call.inputs, strict=True)
            }
            recordings[name] = Recording(
                STAGE_NAME, name, graph, tensor_keys, op=call.op, call_count=self._call_counts[signature]
            )
        return tuple(recordings.values())


@contextmanager
def collect_calls(model_name: str, output_directory: Path) -> Iterator[CallCollector]:
    """Yield a collector, and write its golden when the block ends. A failure changes no file."""
    collector = CallCollector()
    with create_staging_directory(output_directory) as staging_directory:
        yield collector
        collector.write_golden(sanitize_model_name(model_name), staging_directory)


def sanitize_model_name(text: str) -> str:
    """Convert a file's name, in any script, into a model name that `-k` can select.

    A non-ASCII character that is no letter or digit becomes its code point, so that names stay distinct.
    """
    text = unicodedata.normalize("NFC", text)
    text = re.sub(r"[^\w\x00-\x7f]", lambda match: f"u{ord(match[0]):04x}", text)
    return re.sub(r"[^\w-]+", ".", text).strip(".-") or "model"


def sanitize_name(text: str) -> str:
    """Convert a framework's name for a node into one that is valid in a golden."""
    return re.sub(r"[^\w-]+", ".", text, flags=re.ASCII).strip(".-") or "model"


def _choose_unique_name(base_name: str, used_names: Container[str]) -> str:
    name = base_name
    number = 1
    while name in used_names:
        number += 1
        name = f"{base_name}-{number}"
    return name


def _build_graph(call: CanonicalCall, node_name: str) -> Graph:
    inputs: dict[str, Spec] = {}
    weights: dict[str, Spec] = {}
    input_names = []
    for role, values in call.inputs_by_role.items():
        name = f"{node_name}..{role}"  # unique, because no sanitized name has two consecutive dots
        spec = Spec(values.shape, "i32" if role in INDEX_INPUTS else "f32")
        if role in WEIGHT_INPUTS or (role == "b" and values.ndim == 1):
            weights[name] = spec
        else:
            inputs[name] = spec
        input_names.append(name)
    node = Node(op=call.op, inputs=tuple(input_names), output=node_name, attrs=call.attrs)
    return Graph(inputs, weights, (node,), (node_name,))


def _compute_peak_activation(call: CanonicalCall, output: Array) -> float:
    """Return the largest activation. Raise UnsupportedCallError for empty tensors or extreme values."""
    require_support(all(values.size for values in (output, *call.inputs)), "empty")
    activations = [
        values for role, values in call.inputs_by_role.items() if role not in (*WEIGHT_INPUTS, *INDEX_INPUTS)
    ]
    peak = np.max([np.abs(values).max() for values in (output, *activations)]).item()
    is_in_range = all(abs(value) < MAX_MAGNITUDE for value in (peak, *call.attrs.values()))
    require_support(is_in_range, "with infinity, NaN or a mask's value")
    return float(peak)


def _verify_translation(call: CanonicalCall, output: Array) -> None:
    """Raise UnsupportedCallError unless the oracle reproduces `output`: the case would test another op."""
    require_support(call.attrs.get("eps", 1) > 0, "without epsilon")
    graph = _build_graph(call, "y")
    (node,) = graph.nodes
    try:
        output = output.reshape(graph.specs["y"].shape)
    except ValueError:
        raise UnsupportedCallError("of another shape") from None
    axis = node.schema.length_axis
    indices = np.unique(np.linspace(0, output.shape[axis] - 1, COMPARED_POSITION_COUNT).astype(int))
    expected = evaluate_node(node, call.inputs, Contract(), indices).value
    error = np.abs(expected - np.take(output, indices, axis)).max()
    max_error = MAX_TRANSLATION_ERROR * np.abs(output).max() + 1e-6
    require_support(error <= max_error, f"gave other values than {call.op}")
