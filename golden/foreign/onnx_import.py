"""Copies a user's ONNX file into a golden: with sorted nodes, and with its large weights in a second file."""

from collections.abc import Iterator
from graphlib import CycleError
from heapq import heappop, heappush
from pathlib import Path
from typing import BinaryIO
from zlib import crc32

import onnx
import onnx.inliner
from onnx import TensorProto, external_data_helper, helper

from ttsconform.fixtures.errors import InputError
from ttsconform.fixtures.native.onnx.nodes import (
    RANDOM_OPS,
    list_consumed_names,
    list_output_names,
    list_subgraphs,
    walk_nodes,
)

MAX_FILE_BYTES = 2**31 - 1  # of a protobuf; a larger model has external data
MIN_EXTERNAL_BYTES = 1024
WEIGHT_ALIGNMENT_BYTES = 64


def import_model(source_path: Path, output_path: Path) -> None:
    """Write the model at `source_path` to `output_path`, or raise InputError if it is invalid."""
    try:
        file_bytes = source_path.stat().st_size
        if file_bytes > MAX_FILE_BYTES:
            raise ValueError(f"it has {file_bytes:,} bytes, and the format's limit is {MAX_FILE_BYTES:,}")
        model = onnx.load(source_path, format="protobuf", load_external_data=False)
        if model.functions:
            model = onnx.inliner.inline_local_functions(model)
        _validate_interface(model.graph)
        _sort_nodes(model.graph)
        _validate_references(model.graph)
        _name_and_seed_nodes(model.graph)
        data_path = output_path.with_suffix(".bin")
        with data_path.open("wb") as data_file:
            for tensor in model.graph.initializer:
                _load_external_data(tensor, source_path.parent)
                _move_to_file(tensor, data_file, data_path.name)
        for tensor in _walk_inner_tensors(model.graph):
            _load_external_data(tensor, source_path.parent)
    except Exception as error:  # protobuf and onnx raise their own exception types
        cause = "there is not enough memory" if isinstance(error, MemoryError) else str(error)
        raise InputError(f"cannot read {source_path} as an ONNX model: {cause}") from error
    output_path.write_bytes(model.SerializeToString())


def _validate_interface(graph: onnx.GraphProto) -> None:
    if all(node.op_type == "Constant" for node in graph.node) or not graph.output:
        raise ValueError("it has no nodes or no outputs")
    if graph.sparse_initializer:
        raise ValueError("sparse initializers are not supported")
    for value in (*graph.input, *graph.output):
        is_tensor = value.type.WhichOneof("value") in (None, "tensor_type")
        if not is_tensor or value.type.tensor_type.elem_type == TensorProto.STRING:
            raise ValueError(f"its input or output {value.name!r} is not a numeric tensor")


def _validate_references(graph: onnx.GraphProto) -> None:
    defined_names = {value.name for value in (*graph.input, *graph.initializer)}
    defined_names.update(name for node in graph.node for name in node.output)
    used_names = {value.name for value in graph.output}
    used_names.update(name for node in graph.node for name in list_consumed_names(node))
    if undefined_names := used_names - defined_names:
        raise ValueError(f"nothing produces the tensor {min(undefined_names)!r}")


def _sort_nodes(graph: onnx.GraphProto) -> None:
    """Sort topologically, keeping the file's order where it is valid: that order keeps few tensors live."""
    nodes = list(graph.node)
    producer_indices = {name: index for index, node in enumerate(nodes) for name in list_output_names(node)}
    consumer_indices: list[list[int]] = [[] for _ in nodes]
    dependency_counts = []
    for index, node in enumerate(nodes):
        for subgraph in list_subgraphs(node):
            _sort_nodes(subgraph)
        dependencies = {
            producer_indices[name] for name in list_consumed_names(node) if name in producer_indices
        }
        dependency_counts.append(len(dependencies))
        for dependency in dependencies:
            consumer_indices[dependency].append(index)
    ready_indices = [index for index, count in enumerate(dependency_counts) if not count]
    order = []
    while ready_indices:
        order.append(heappop(ready_indices))
        for index in consumer_indices[order[-1]]:
            dependency_counts[index] -= 1
            if not dependency_counts[index]:
                heappush(ready_indices, index)
    if len(order) < len(nodes):
        raise CycleError("its nodes form a cycle")
    if order != sorted(order):
        graph.ClearField("node")
        graph.node.extend(nodes[index] for index in order)


def _name_and_seed_nodes(graph: onnx.GraphProto) -> None:
    """Name each unnamed node after its output. Seed each random op, so that new sessions agree."""
    for node in walk_nodes(graph):
        node.name = node.name or list_output_names(node)[0]
        if node.op_type in RANDOM_OPS and all(attribute.name != "seed" for attribute in node.attribute):
            node.attribute.append(helper.make_attribute("seed", float(1 + crc32(node.name.encode()) % 2**20)))


def _walk_inner_tensors(graph: onnx.GraphProto) -> Iterator[TensorProto]:
    for node in walk_nodes(graph):
        yield from (attribute.t for attribute in node.attribute if attribute.HasField("t"))
        for subgraph in list_subgraphs(node):
            yield from subgraph.initializer


def _load_external_data(tensor: TensorProto, directory: Path) -> None:
    if tensor.data_location == TensorProto.EXTERNAL:
        external_data_helper.load_external_data_for_tensor(tensor, str(directory))
        tensor.data_location = TensorProto.DEFAULT
        tensor.ClearField("external_data")


def _move_to_file(tensor: TensorProto, data_file: BinaryIO, file_name: str) -> None:
    data = tensor.raw_data
    if len(data) < MIN_EXTERNAL_BYTES:
        return
    data_file.write(bytes(-data_file.tell() % WEIGHT_ALIGNMENT_BYTES))
    external_data_helper.set_external_data(tensor, file_name, data_file.tell(), len(data))
    data_file.write(data)
    tensor.ClearField("raw_data")
