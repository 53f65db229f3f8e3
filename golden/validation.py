"""Validates a golden before a backend receives it: an out-of-range index can crash a driver."""

import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from itertools import pairwise
from math import prod

from ttsconform.fixtures.ops.graph import BLOCKS, Graph, Node, Spec
from ttsconform.golden.files import TensorEntry
from ttsconform.golden.format import GraphTemplate, Manifest, Recording
from ttsconform.golden.size_limits import MAX_GRAPH_BYTES, MAX_TENSOR_ELEMENTS, estimate_peak_bytes

MAX_AXIS_COUNT = 3
MAX_LENGTH_COUNT = 32

# The minimum of each attribute that must be an integer.
_INTEGER_ATTRIBUTE_MINIMUMS = {
    **dict.fromkeys(("stride", "dilation", "groups", "head_dim"), 1),
    **dict.fromkeys(("pad_left", "pad_right", "trim_left", "trim_right", "window"), 0),
    **dict.fromkeys(("start", "stop"), -MAX_TENSOR_ELEMENTS),
}
_POSITIVE_ATTRIBUTES = ("eps", "theta")
_F32_MAX = 3.4028235e38


def validate_manifest(
    manifest: Manifest, entries: Mapping[str, TensorEntry], *, check_every_length: bool = True
) -> None:
    """Raise ValueError, naming the invalid part, unless every graph of `manifest` is safe to run.

    `entries` holds the stored tensors by key. Without `check_every_length`, a graph template is checked
    at its first length only.
    """
    _require(bool(manifest.recordings or manifest.templates or manifest.native), "it holds nothing to run")
    _require(
        0 < manifest.sample_rate < 2**20 and 0 <= manifest.frame_samples < 2**20,
        "its sample_rate or frame_samples is out of range",
    )
    _check_names([manifest.model], re.UNICODE)  # a user's file name, in any script
    _check_names([manifest.fingerprint, *manifest.stage_roles])
    _check_names(manifest.node_counts)
    _require(all(count >= 0 for count in manifest.node_counts.values()), "a node count is negative")
    recording_ids = {(each.stage, each.op is None, each.name) for each in manifest.recordings}
    _require(len(recording_ids) == len(manifest.recordings), "two recordings of a stage have the same name")
    template_stages = {template.stage for template in manifest.templates}
    _require(len(template_stages) == len(manifest.templates), "a stage has two graph templates")
    for recording in manifest.recordings:
        with _prefix_errors(f"the recording {recording.name!r} of {recording.stage!r}"):
            _check_recording(recording, entries)
    for template in manifest.templates:
        with _prefix_errors(f"the graph template of {template.stage!r}"):
            _check_template(template, check_every_length)


@contextmanager
def _prefix_errors(location: str) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise ValueError(f"in {location}, {error}") from error


def _require(condition: bool, message: str) -> None:
    if not condition:
        raise ValueError(message)


def _check_names(names: Iterable[str], flags: re.RegexFlag = re.ASCII) -> None:
    for name in names:
        if not re.fullmatch(r"\w[\w.-]*", name, flags):
            raise ValueError(f"the name {name!r} has characters other than letters, digits and ._-")


def _check_graph(graph: Graph, names_with_output_kind: Iterable[str]) -> None:
    is_native = graph.native_format or any(node.native for node in graph.nodes)
    _require(not is_native, "a recording or a template holds a native graph")
    node_outputs = [name for node in graph.nodes for name in node.outputs]
    _check_names([*graph.leaves, *(node.op for node in graph.nodes), *node_outputs])
    _require(not graph.inputs.keys() & graph.weights.keys(), "a tensor is both an input and a weight")
    # Shape inference assumes valid attributes and leaves, so these two checks precede `graph.specs`.
    for node in graph.nodes:
        _check_attributes(node)
    for name, spec in graph.leaves.items():
        _check_leaf(name, spec)
    _check_size_limits(graph)
    for node in graph.nodes:
        _check_input_types(graph, node)
    node_inputs = {name for node in graph.nodes for name in node.inputs}
    _require(graph.leaves.keys() <= node_inputs, "an input or weight is unused")
    _require(
        bool(graph.outputs) and set(graph.outputs) <= set(node_outputs),
        "its outputs are not those of its nodes",
    )
    _require(set(names_with_output_kind) <= set(graph.outputs), "a key of `meanings` belongs to no output")


def _check_attributes(node: Node) -> None:
    _check_names(node.attrs)
    for name, value in node.attrs.items():
        _require(_is_valid_attribute(name, value), f"node {node.output} has {name} = {value!r:.40}")


def _is_valid_attribute(name: str, value: object) -> bool:
    if name in _INTEGER_ATTRIBUTE_MINIMUMS:
        return type(value) is int and _INTEGER_ATTRIBUTE_MINIMUMS[name] <= value <= MAX_TENSOR_ELEMENTS
    if isinstance(value, bool) or not isinstance(value, int | float):
        return False
    if name in _POSITIVE_ATTRIBUTES:
        return 0 < value <= _F32_MAX
    return abs(value) <= _F32_MAX


def _check_leaf(name: str, spec: Spec) -> None:
    _require(
        len(spec.shape) <= MAX_AXIS_COUNT and min(spec.shape, default=0) > 0,
        f"{name} is {spec}, but must have 1 to {MAX_AXIS_COUNT} axes of positive size",
    )
    block_size = BLOCKS[spec.dtype].value_count
    _require(
        spec.shape[-1] % block_size == 0,
        f"{name} is {spec}, but its last axis must be a multiple of the block size {block_size}",
    )


def _check_size_limits(graph: Graph) -> None:
    for name, spec in graph.specs.items():
        _require(
            prod(spec.shape) <= MAX_TENSOR_ELEMENTS,
            f"{name} is over the limit of {MAX_TENSOR_ELEMENTS:,} values",
        )
    _require(
        estimate_peak_bytes(graph) <= MAX_GRAPH_BYTES,
        f"it needs memory over the limit of {MAX_GRAPH_BYTES // 2**30} GiB",
    )


def _check_input_types(graph: Graph, node: Node) -> None:
    """Require f32 or i32 for every input but a weight matrix."""
    for role, name in node.roles.items():
        is_weight_matrix = role == "weight" and name in graph.weights and not node.schema.is_convolution
        spec = graph.specs[name]
        _require(is_weight_matrix or spec.dtype in ("f32", "i32"), f"{name} is {spec}, not f32 or i32")


def _check_recording(recording: Recording, entries: Mapping[str, TensorEntry]) -> None:
    graph = recording.graph
    _check_names([recording.stage, recording.name])
    _check_graph(graph, recording.output_kinds)
    _require(
        0 < recording.call_count < 2**31 and 0 <= recording.frame_count < 2**31,
        "its calls or frames are out of range",
    )
    _check_stored_tensors(recording, entries)
    if recording.op is not None:
        ops = [node.op for node in graph.nodes]
        _require(ops == [recording.op], f"the graph is not one {recording.op!r}")
    _check_stored_indices(recording, entries)


def _check_stored_tensors(recording: Recording, entries: Mapping[str, TensorEntry]) -> None:
    """Require exactly one stored tensor of the declared type and shape for each leaf and stage output."""
    graph = recording.graph

    def check_tensor(name: str, keys: Mapping[str, str], dtype: str) -> None:
        entry = entries.get(keys.get(name, ""))
        actual = f"{entry.dtype}{list(entry.shape)}" if entry else "missing"
        expected = f"{dtype}{list(graph.specs[name].shape)}"
        _require(actual == expected, f"the tensor of {name} is {actual}, not {expected}")

    for name, spec in graph.leaves.items():
        check_tensor(name, recording.tensors, spec.dtype)
    stored_outputs = graph.outputs if recording.op is None else ()
    for name in stored_outputs:
        check_tensor(name, recording.reference, "f32")
        check_tensor(name, recording.oracle, "f64")
    _require(
        set(recording.tensors) == set(graph.leaves)
        and set(recording.reference) == set(recording.oracle) == set(stored_outputs),
        "it lists tensors that its graph lacks",
    )


def _check_stored_indices(recording: Recording, entries: Mapping[str, TensorEntry]) -> None:
    graph = recording.graph
    for node in graph.nodes:
        for name in node.inputs:
            if graph.specs[name].dtype != "i32":
                continue
            indices = entries[recording.tensors[name]].map_array()
            row_count = _count_indexed_rows(graph, node)
            _require(
                0 <= indices.min() <= indices.max() < row_count,
                f"{name} has an index outside the {row_count} rows of {node.output}",
            )


def _count_indexed_rows(graph: Graph, node: Node) -> int:
    """Return the row count of the tensor that the node's ids or positions index, if they index one."""
    roles = node.roles
    if "ids" in roles:
        indexed_name = roles["weight"]
    elif node.schema.cache_input is not None:
        indexed_name = roles[node.schema.cache_input]
    else:
        return MAX_TENSOR_ELEMENTS
    return graph.specs[indexed_name].shape[0]


def _check_template(template: GraphTemplate, check_every_length: bool) -> None:
    _check_names([template.stage, template.unit.replace(" ", "-")])
    _require(len(template.lengths) <= MAX_LENGTH_COUNT, f"it has over {MAX_LENGTH_COUNT} lengths")
    _require(
        all(previous < length for previous, length in pairwise((0, *template.lengths))),
        "the lengths are not positive and increasing",
    )
    _check_growth(template)
    graphs = [template.graph]
    if check_every_length:
        graphs += [template.build_graph(length) for length in template.lengths[1:]]
    for graph in graphs:
        _check_graph(graph, template.output_kinds)
        _check_position_counts(graph)


def _check_growth(template: GraphTemplate) -> None:
    inputs = template.graph.inputs
    _require(bool(template.growth) == bool(template.lengths), "it needs both lengths and growth, or neither")
    _require(template.growth.keys() <= inputs.keys(), "a key of `growth` is not an input")
    for name, growth in template.growth.items():
        _require(
            len(growth) == len(inputs[name].shape) and min(growth, default=0) >= 0,
            f"{name!r} cannot grow by {growth}",
        )


def _check_position_counts(graph: Graph) -> None:
    """Require that seeded positions, which are consecutive, fit in the cache that they index."""
    for node in graph.nodes:
        if positions_name := node.roles.get("positions"):
            _require(
                graph.specs[positions_name].shape[0] <= _count_indexed_rows(graph, node),
                f"{positions_name} has more positions than {node.output} has rows",
            )
