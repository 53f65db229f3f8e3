"""Replace a golden's inputs with those in a dump, so that the dump is checked on the engine's own inputs."""

from collections.abc import Collection, Mapping
from math import prod
from pathlib import Path
from uuid import uuid4

import numpy as np
from msgspec.structs import replace

from ttsconform.fixtures.errors import InputError
from ttsconform.fixtures.ops.encoding import Array
from ttsconform.fixtures.ops.graph import Graph, Node, Spec
from ttsconform.fixtures.ops.schemas import INDEX_INPUTS
from ttsconform.fixtures.ops.sources import Positions, Source, Stored
from ttsconform.suites.cases.workload import Workload


def substitute_inputs(workload: Workload, inputs: Mapping[str, Array], scratch_directory: Path) -> Workload:
    """Return `workload` with the values in `inputs`, which are stored in `scratch_directory`.

    `inputs` may have another length than the golden's. It may also name intermediate tensors:
    those become inputs, and the nodes that are then unused are removed.
    """
    graph = workload.graph
    inputs = _split_codes(graph, inputs)
    input_specs = dict(graph.inputs)
    sources = dict(workload.explicit_sources)
    for name, dumped_values in inputs.items():
        golden_spec = graph.specs[name]
        values = _convert_input(name, dumped_values, golden_spec)
        input_specs[name] = _infer_input_spec(graph, name, values)
        sources[name] = _store_values(values, scratch_directory)
        if input_specs[name] != golden_spec and "positions" not in inputs:
            input_specs["positions"] = Spec(input_specs[name].shape[:1], "i32")
            sources["positions"] = Positions()
        _validate_row_indices(graph, name, values)
    new_graph = replace(graph, inputs=input_specs, nodes=_list_required_nodes(graph, inputs))
    try:
        new_graph.specs  # noqa: B018 (the property validates the shapes)
    except ValueError as error:
        raise InputError(f"the dump's inputs have incompatible shapes: {error}") from None
    return Workload(new_graph, sources)


def _convert_to_indices(values: Array, description: str) -> Array:
    """Convert `values` to int32. Engines often store ids as f32."""
    numbers = values.astype(np.float64)
    if not np.all((numbers == np.rint(numbers)) & (numbers >= 0) & (numbers < 2**31)):
        raise InputError(f"{description} must be non-negative integers")
    return numbers.astype(np.int32)


def _convert_to_code_table(values: Array, group_count: int) -> Array:
    """Return `values` as [frames, codes]. The code predictor has one input fewer than a frame has codes."""
    table = np.atleast_2d(_convert_to_indices(values, "the dump's codes").squeeze())
    for column_count in (group_count, group_count + 1):
        for candidate in (table, table.T):
            if candidate.ndim == 2 and candidate.shape[1] == column_count:
                return candidate
    raise InputError(
        f"the dump's codes have the shape {list(values.shape)}, and a frame has {group_count} codes"
    )


def _split_codes(graph: Graph, inputs: Mapping[str, Array]) -> dict[str, Array]:
    """Return `inputs` with the table `codes` replaced by its columns: `codes.0`, `codes.1` and so on."""
    split_inputs = dict(inputs)
    if "codes" in split_inputs:
        group_count = sum(name.startswith("codes.") for name in graph.inputs)
        table = _convert_to_code_table(split_inputs.pop("codes"), group_count)
        split_inputs |= {f"codes.{group}": table[:, group] for group in range(group_count)}
    return split_inputs


def _convert_input(name: str, values: Array, spec: Spec) -> Array:
    if spec.dtype == "i32":
        return _convert_to_indices(values, name)
    converted = values.astype(np.float32)
    if not np.isfinite(converted).all():
        raise InputError(f"the input {name} holds NaN or infinity")
    return converted


def _infer_input_spec(graph: Graph, name: str, values: Array) -> Spec:
    """Return the spec of `values` as the tensor `name`. Only an axis that follows `positions` may differ."""
    golden_spec = graph.specs[name]
    row_count, *row_shape = golden_spec.shape
    positions_spec = graph.inputs.get("positions")
    if positions_spec is not None and positions_spec.shape[0] == row_count > 1:
        row_count = values.size // prod(row_shape)
    shape = (row_count, *row_shape)
    if values.squeeze().shape != tuple(size for size in shape if size != 1):
        raise InputError(
            f"the input {name} has the shape {list(values.shape)}, expected {list(golden_spec.shape)}"
        )
    return Spec(shape, golden_spec.dtype)


def _validate_row_indices(graph: Graph, name: str, values: Array) -> None:
    """Raise InputError if the tensor `name` indexes past the rows of an embedding table or a cache."""
    for node in graph.nodes:
        is_index_input = any(node.roles.get(role) == name for role in INDEX_INPUTS)
        if not (node.schema.is_data_movement and is_index_input):
            continue
        row_count = graph.specs[node.inputs[0]].shape[0]
        if values.max() >= row_count:
            raise InputError(f"the dump's {name} reach {values.max()}, and the table has {row_count} rows")


def _list_required_nodes(graph: Graph, input_names: Collection[str]) -> tuple[Node, ...]:
    """Return the nodes on which the outputs depend when the tensors `input_names` are inputs."""
    required_names = set(graph.outputs)
    nodes = []
    for node in reversed(graph.nodes):
        if node.output in required_names and node.output not in input_names:
            required_names.update(node.inputs)
            nodes.append(node)
    return tuple(reversed(nodes))


def _store_values(values: Array, scratch_directory: Path) -> Source:
    path = scratch_directory / uuid4().hex
    values.tofile(path)
    return Stored(str(path), offset=0)
