"""Lower the ops that only move data."""

from math import prod

from ttsconform.fixtures.ops.graph import Node
from ttsconform.fixtures.ops.schemas import get_row_range
from ttsconform.runners.vulkan.arithmetic import ceil_div
from ttsconform.runners.vulkan.lowering.elementwise import emit_copy
from ttsconform.runners.vulkan.lowering.fusion import FusedNode
from ttsconform.runners.vulkan.lowering.lowered_graph import WEIGHT_TYPES, LoweredGraph
from ttsconform.runners.vulkan.tensors import AccessPattern, VulkanTensor

_TRANSPOSE_TILE_SIZE = 32


def lower_embedding(lowered: LoweredGraph, fused: FusedNode) -> None:
    """Lower an embedding as a gather of rows."""
    node = fused.node
    _emit_lookup(lowered, node, node.roles["weight"], node.roles["ids"], is_scatter=False)


def lower_kv_write(lowered: LoweredGraph, fused: FusedNode) -> None:
    """Lower a KV write as a scatter of rows."""
    node = fused.node
    prepare_cache_output(lowered, node)
    _emit_lookup(lowered, node, node.roles["rows"], node.roles["positions"], is_scatter=True)


def prepare_cache_output(lowered: LoweredGraph, node: Node) -> VulkanTensor:
    """Return the tensor that the KV write `node` updates.

    It is the input cache itself, or a copy if the unmodified cache is a graph output.
    """
    cache = lowered.get_tensor(node.inputs[0])
    if node.inputs[0] in lowered.graph.outputs:
        emit_copy(lowered, node, cache, cache.element_count)
    else:
        cache.is_persistent |= node.output in lowered.graph.outputs
        lowered.tensors[node.output] = cache
    return lowered.get_tensor(node.output)


def lower_transpose(lowered: LoweredGraph, fused: FusedNode) -> None:
    """Lower a transpose of the last two axes. If either has length 1, it is a copy."""
    node = fused.node
    source = lowered.get_tensor(node.inputs[0])
    *batch_shape, row_count, column_count = lowered.get_shape(node.inputs[0])
    matrix_count = prod(batch_shape)
    matrix_size = row_count * column_count
    if 1 in (row_count, column_count):
        emit_copy(lowered, node, source, matrix_count * matrix_size)
        return
    output = lowered.get_tensor(node.output)
    accesses = {
        "x": AccessPattern(source, {"matrix": matrix_size, "row": column_count, "column": 1}),
        "y": AccessPattern(output, {"matrix": matrix_size, "row": 1, "column": row_count}),
    }
    kernel = lowered.specialize_shader("transpose", TILE_SIZE=_TRANSPOSE_TILE_SIZE)
    partitions = lowered.partition_work(accesses, matrix=matrix_count, row=row_count, column=column_count)
    for ranges, views in partitions:
        parameters = {
            "row_count": len(ranges["row"]),
            "column_count": len(ranges["column"]),
            "x_stride": column_count,
            "y_stride": row_count,
        }
        tile_count = prod(ceil_div(len(ranges[axis]), _TRANSPOSE_TILE_SIZE) for axis in ("row", "column"))
        group_count = len(ranges["matrix"]) * tile_count
        lowered.add_launch(node, kernel, views, group_count=group_count, parameters=parameters)


def lower_concat(lowered: LoweredGraph, fused: FusedNode) -> None:
    """Lower a concatenation of rows as two copies."""
    first, second = map(lowered.get_tensor, fused.node.inputs)
    emit_copy(lowered, fused.node, first, first.element_count)
    emit_copy(lowered, fused.node, second, second.element_count, output_offset=first.element_count)


def lower_slice(lowered: LoweredGraph, fused: FusedNode) -> None:
    """Lower a slice of rows as a copy."""
    node = fused.node
    row_count, width = lowered.get_shape(node.inputs[0])
    row_range = get_row_range(node.attrs, row_count)
    source = lowered.get_tensor(node.inputs[0])
    emit_copy(lowered, node, source, len(row_range) * width, source_offset=row_range.start * width)


def _emit_lookup(
    lowered: LoweredGraph, node: Node, source_name: str, ids_name: str, *, is_scatter: bool
) -> None:
    """Emit launches that gather rows from the table `source_name`, or scatter its rows into the output."""
    (id_count,) = lowered.get_shape(ids_name)
    table_row_count, width = lowered.get_shape(node.output if is_scatter else source_name)
    output_axis = "table_row" if is_scatter else "row"
    source_axis = "row" if is_scatter else "table_row"
    accesses = {
        "y": AccessPattern(lowered.get_tensor(node.output), {output_axis: width}, width),
        "weight": AccessPattern(lowered.get_tensor(source_name), {source_axis: width}, width),
        "ids": AccessPattern(lowered.get_tensor(ids_name), {"row": 1}),
    }
    source_type = lowered.graph.specs[source_name].dtype
    kernel = lowered.specialize_shader(
        "lookup", SCATTER=is_scatter, WEIGHT_TYPE=WEIGHT_TYPES.index(source_type)
    )
    for ranges, views in lowered.partition_work(accesses, row=id_count, table_row=table_row_count):
        element_count = len(ranges["row"]) * width
        parameters = {
            "element_count": element_count,
            "width": width,
            "first_row": ranges["table_row"].start,
            "table_row_count": len(ranges["table_row"]),
        }
        group_count = ceil_div(element_count, lowered.traits.default_thread_count)
        lowered.add_launch(
            node,
            kernel,
            views,
            group_count=group_count,
            parameters=parameters,
            traffic_bytes=8 * element_count,
        )
