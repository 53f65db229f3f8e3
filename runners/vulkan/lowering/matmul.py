"""Lower linear layers, convolutions and transposed convolutions."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from math import prod

import numpy as np

from ttsconform.fixtures.ops.encoding import Array
from ttsconform.fixtures.ops.graph import BLOCKS, Node
from ttsconform.runners.protocol import TooLarge, Unsupported
from ttsconform.runners.vulkan.arithmetic import ceil_div
from ttsconform.runners.vulkan.lowering.elementwise import emit_epilogue
from ttsconform.runners.vulkan.lowering.epilogue import Epilogue
from ttsconform.runners.vulkan.lowering.fusion import FusedNode
from ttsconform.runners.vulkan.lowering.geometry import MATMUL_OPS, MatmulGeometry, get_matmul_geometry
from ttsconform.runners.vulkan.lowering.lowered_graph import MAX_LOOP_ITERATIONS, WEIGHT_TYPES, LoweredGraph
from ttsconform.runners.vulkan.lowering.tiling import Tiling, choose_tiling
from ttsconform.runners.vulkan.tensors import AccessPattern, IndexRanges, TensorView, VulkanTensor
from ttsconform.runners.vulkan.traits import VulkanTraits


def lower_matmul(lowered: LoweredGraph, fused: FusedNode) -> None:
    """Lower a linear layer or a convolution, with the nodes fused into it."""
    node = fused.node
    geometry = get_matmul_geometry(lowered.graph, node)
    if node.roles["weight"] not in lowered.graph.weights:
        raise Unsupported(f"{node.op} {node.output}: its weight must be known when the graph is loaded")
    if geometry.tap_count > MAX_LOOP_ITERATIONS:
        raise TooLarge(f"{node.op} {node.output} has more than {MAX_LOOP_ITERATIONS} taps")
    if fused.up_projection:
        geometry = replace(geometry, phase_count=2)  # the gate and up outputs are interleaved
    tiling = choose_tiling(geometry, _apportion_processors(lowered, node))
    element_count = prod(lowered.get_shape(node.output))
    partial_sums = VulkanTensor(f"partial sums of {node.output}", element_count * tiling.split_count)
    is_multipass = _needs_multiple_passes(lowered, fused, geometry, tiling)
    if is_multipass or not lowered.fits_one_binding(partial_sums):
        tiling = tiling._replace(split_count=1)
        partial_sums = replace(partial_sums, element_count=element_count)
    if tiling.split_count > 1 or (is_multipass and not fused.epilogue.is_bias_only):
        _emit_matmul(lowered, fused, geometry, tiling, partial_sums, Epilogue())
        emit_epilogue(lowered, fused, partial_sums, part_count=tiling.split_count)
    else:
        _emit_matmul(lowered, fused, geometry, tiling, lowered.get_tensor(fused.output), fused.epilogue)


def _apportion_processors(lowered: LoweredGraph, node: Node) -> VulkanTraits:
    """Return traits with `node`'s share of the processors: products of the same input run concurrently."""
    siblings = [consumer for consumer in lowered.consumers[node.inputs[0]] if consumer.op in MATMUL_OPS]
    total_element_count = sum(prod(lowered.get_shape(sibling.output)) for sibling in siblings)
    fraction = prod(lowered.get_shape(node.output)) / total_element_count
    return replace(lowered.traits, processor_count=max(1, round(fraction * lowered.traits.processor_count)))


def _needs_multiple_passes(
    lowered: LoweredGraph, fused: FusedNode, geometry: MatmulGeometry, tiling: Tiling
) -> bool:
    """Return whether the sum exceeds one invocation's loop limit, or its operands exceed one binding."""
    accesses = _build_operand_accesses(lowered, fused, geometry, tiling.block_size)
    block_count = ceil_div(geometry.input_count, tiling.block_size)
    if block_count * geometry.tap_count > MAX_LOOP_ITERATIONS:
        return True
    partitions = lowered.partition_work(accesses, **_get_output_axes(geometry), block=block_count)
    return any(len(ranges["block"]) < block_count for ranges, _ in partitions)


def _get_output_axes(geometry: MatmulGeometry) -> dict[str, int]:
    """Return the lengths of the non-reduction axes. A convolution is never split along its length."""
    return {
        "batch": geometry.batch_size,
        "group": geometry.group_count,
        "channel": geometry.channel_count,
        "row": 1 if geometry.is_convolution else geometry.column_count,
    }


def _build_weight_access(
    lowered: LoweredGraph, fused: FusedNode, geometry: MatmulGeometry, block_size: int
) -> AccessPattern:
    weight_names = [node.roles["weight"] for node in (fused.node, fused.up_projection) if node]

    def pack_weights() -> Array:
        packed = [geometry.pack_weight(lowered.weights[name], block_size) for name in weight_names]
        return np.concatenate(packed, axis=2) if fused.up_projection else packed[0]

    key: tuple[object, ...] = (*weight_names, geometry.op)
    if geometry.is_convolution:
        key += (geometry.group_count, geometry.phase_count, block_size)
    weight_stride = geometry.get_weight_stride(block_size)
    tensor = lowered.get_constant_tensor(
        key,
        pack_weights,
        element_count=geometry.group_count * geometry.output_count * weight_stride,
        element_bytes=BLOCKS[geometry.weight_type].nbytes,
    )
    block_stride = block_size * geometry.tap_count
    strides = {
        "group": geometry.output_count * weight_stride,
        "channel": geometry.phase_count * weight_stride,
        "block": block_stride,
    }
    return AccessPattern(tensor, strides, (geometry.phase_count - 1) * weight_stride + block_stride)


def _build_operand_accesses(
    lowered: LoweredGraph, fused: FusedNode, geometry: MatmulGeometry, block_size: int
) -> dict[str, AccessPattern]:
    accesses = {"weight": _build_weight_access(lowered, fused, geometry, block_size)}
    x = lowered.get_tensor(fused.input_name)
    if geometry.is_convolution:
        group_stride = geometry.input_count * geometry.x_stride
        strides = {
            "batch": geometry.group_count * group_stride,
            "group": group_stride,
            "block": block_size * geometry.x_stride,
        }
        accesses["x"] = AccessPattern(x, strides, min(block_size, geometry.input_count) * geometry.x_stride)
    else:
        accesses["x"] = AccessPattern(x, {"row": geometry.x_stride, "block": block_size}, block_size)
    if fused.input_norm:
        gain = lowered.get_tensor(fused.input_norm.roles["gain"])
        accesses["norm_gain"] = AccessPattern(gain, {"block": block_size}, block_size)
    return accesses


def _build_output_access(geometry: MatmulGeometry, output: VulkanTensor, part_size: int) -> AccessPattern:
    last_part_offset = output.element_count - part_size
    if not geometry.is_convolution:
        return AccessPattern(output, {"row": geometry.y_stride, "channel": 1}, last_part_offset + 1)
    group_stride = geometry.channel_count * geometry.y_stride
    strides = {
        "batch": geometry.group_count * group_stride,
        "group": group_stride,
        "channel": geometry.y_stride,
    }
    return AccessPattern(output, strides, last_part_offset + geometry.y_stride)


def _partition_matmul(
    lowered: LoweredGraph, geometry: MatmulGeometry, block_size: int, accesses: Mapping[str, AccessPattern]
) -> Iterator[tuple[IndexRanges, dict[str, TensorView]]]:
    """Split the product into passes over the sum, then by batch item, then to fit the bindings."""
    blocks = range(ceil_div(geometry.input_count, block_size))
    blocks_per_pass = MAX_LOOP_ITERATIONS // geometry.tap_count
    for first_block in blocks[::blocks_per_pass]:
        for batch_index in range(geometry.batch_size):
            axes = _get_output_axes(geometry) | {
                "batch": range(batch_index, batch_index + 1),
                "block": blocks[first_block : first_block + blocks_per_pass],
            }
            yield from lowered.partition_work(accesses, **axes)


def _emit_matmul(
    lowered: LoweredGraph,
    fused: FusedNode,
    geometry: MatmulGeometry,
    tiling: Tiling,
    output: VulkanTensor,
    epilogue: Epilogue,
) -> None:
    """Emit the launches that store the product in `output`. The first pass applies `epilogue`."""
    block_size = tiling.block_size
    part_size = output.element_count // tiling.split_count
    output_access = _build_output_access(geometry, output, part_size)
    accesses = {
        "y": output_access,
        **_build_operand_accesses(lowered, fused, geometry, block_size),
        **epilogue.build_accesses(lowered, output_access, {"group": geometry.channel_count, "channel": 1}),
    }
    common_constants = _build_constants(fused, geometry, tiling)
    common_parameters = {
        "weight_stride": geometry.get_weight_stride(block_size),
        "x_stride": geometry.x_stride,
        "y_stride": geometry.y_stride,
        "tap_count": geometry.tap_count,
        "stride": geometry.stride,
        "dilation": geometry.dilation,
        "pad": geometry.pad,
        "phase_count": geometry.phase_count,
        "trim": geometry.trim,
        "split_count": tiling.split_count,
        "part_size": part_size,
        "eps": fused.norm_eps,
        **epilogue.parameters,
    }
    for ranges, views in _partition_matmul(lowered, geometry, block_size, accesses):
        first_input = ranges["block"].start * block_size
        input_count = min(geometry.input_count - first_input, len(ranges["block"]) * block_size)
        output_count = len(ranges["channel"]) * geometry.phase_count
        column_count = geometry.column_count if geometry.is_convolution else len(ranges["row"])
        sizes = {
            "group_count": len(ranges["group"]),
            "output_count": output_count,
            "column_count": column_count,
            "input_count": input_count,
        }
        constants = common_constants | tiling.get_size_constants(input_count, column_count)
        if first_input == 0:
            constants |= epilogue.constants
        else:
            constants |= Epilogue().constants | {"ACCUMULATE": True}
        tile_count = len(ranges["group"]) * tiling.count_tiles(output_count, column_count)
        lowered.add_launch(
            fused.node,
            lowered.specialize_shader(tiling.shader_name, tiling.variant, **constants),
            views,
            group_count=tile_count * tiling.split_count,
            parameters=common_parameters | sizes,
            flops=2 * prod(sizes.values()) * geometry.tap_count,
        )


def _build_constants(fused: FusedNode, geometry: MatmulGeometry, tiling: Tiling) -> dict[str, int]:
    constants = tiling.constants | {"WEIGHT_TYPE": WEIGHT_TYPES.index(geometry.weight_type)}
    if tiling.shader_name == "matvec":
        return constants | {"NORMALISE": bool(fused.input_norm), "GATED": bool(fused.up_projection)}
    return constants | {
        "IS_CONVOLUTION": geometry.is_convolution,
        "IS_TRANSPOSED": geometry.is_transposed,
        "DEPTHWISE": geometry.input_count == 1,
        "ALIGNED": geometry.input_count % tiling.block_size == 0,
        "BLOCK_SIZE": tiling.block_size,
        "TILE_OUTPUTS": tiling.output_count,
        "TILE_COLUMNS": tiling.column_count,
    }
