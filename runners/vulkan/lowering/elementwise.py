"""Lower element-wise ops that are not fused into another kernel, and copies."""

from collections.abc import Mapping
from math import prod

from ttsconform.fixtures.ops.graph import Node
from ttsconform.runners.vulkan.arithmetic import ceil_div
from ttsconform.runners.vulkan.lowering.epilogue import Epilogue
from ttsconform.runners.vulkan.lowering.fusion import FusedNode
from ttsconform.runners.vulkan.lowering.lowered_graph import LoweredGraph
from ttsconform.runners.vulkan.tensors import AccessPattern, VulkanTensor


def lower_elementwise(lowered: LoweredGraph, fused: FusedNode) -> None:
    """Lower a chain of element-wise ops."""
    if fused.sum_terms:
        _emit_sum(lowered, fused)
    else:
        emit_epilogue(lowered, fused, lowered.get_tensor(fused.node.inputs[0]))


def emit_epilogue(lowered: LoweredGraph, fused: FusedNode, source: VulkanTensor, part_count: int = 1) -> None:
    """Emit launches that apply `fused.epilogue` to `source`, and store the result in `fused.output`.

    If `part_count` > 1, `source` holds that many partial sums per element, and must fit one binding.
    """
    epilogue = fused.epilogue
    shape = lowered.get_shape(fused.output)
    element_count = prod(shape)
    if epilogue.channel_axis is None:
        channel_count = 1
        channel_length = element_count
    else:
        channel_count = shape[epilogue.channel_axis]
        channel_length = 1 if epilogue.channel_axis == -1 else shape[-1]
    outer_stride = channel_count * channel_length
    strides = {"outer": outer_stride, "channel": channel_length, "element": 1}
    output_access = AccessPattern(lowered.get_tensor(fused.output), strides)
    accesses = {
        "y": output_access,
        "x": AccessPattern(source, strides, run_length=1 + (part_count - 1) * element_count),
        **epilogue.build_accesses(lowered, output_access, channel_strides={"channel": 1}),
    }
    axes = {"outer": element_count // outer_stride, "channel": channel_count, "element": channel_length}
    _emit_elementwise(lowered, fused.node, accesses, axes, epilogue, part_count)


def emit_copy(
    lowered: LoweredGraph,
    node: Node,
    source: VulkanTensor,
    element_count: int,
    *,
    source_offset: int = 0,
    output_offset: int = 0,
) -> None:
    """Emit launches that copy `element_count` elements from `source` to the output of `node`."""
    accesses = {
        "y": AccessPattern(lowered.get_tensor(node.output), {"element": 1}, offset=output_offset),
        "x": AccessPattern(source, {"element": 1}, offset=source_offset),
    }
    axes = {"outer": 1, "channel": 1, "element": element_count}
    _emit_elementwise(lowered, node, accesses, axes, Epilogue(), part_count=1)


def _emit_sum(lowered: LoweredGraph, fused: FusedNode) -> None:
    accesses = {"y": AccessPattern(lowered.get_tensor(fused.output), {"element": 1})}
    for index, name in enumerate(fused.sum_terms):
        accesses[f"x{index}"] = AccessPattern(lowered.get_tensor(name), {"element": 1})
    kernel = lowered.specialize_shader("sum", TERM_COUNT=len(fused.sum_terms))
    for ranges, views in lowered.partition_work(accesses, element=prod(lowered.get_shape(fused.output))):
        element_count = len(ranges["element"])
        group_count = ceil_div(element_count, lowered.traits.default_thread_count)
        parameters = {"element_count": element_count}
        lowered.add_launch(fused.node, kernel, views, group_count=group_count, parameters=parameters)


def _emit_elementwise(
    lowered: LoweredGraph,
    node: Node,
    accesses: Mapping[str, AccessPattern],
    axes: Mapping[str, int],
    epilogue: Epilogue,
    part_count: int,
) -> None:
    values_per_thread = 4 if part_count == 1 else 1
    kernel = lowered.specialize_shader(
        "elementwise", VALUES_PER_THREAD=values_per_thread, SUM_PARTS=part_count > 1, **epilogue.constants
    )
    for ranges, views in lowered.partition_work(accesses, **axes):
        element_count = prod(map(len, ranges.values()))
        parameters = {
            "element_count": element_count,
            "channel_count": len(ranges["channel"]),
            "channel_length": len(ranges["element"]),
            "part_count": part_count,
            **epilogue.parameters,
        }
        group_count = ceil_div(element_count, lowered.traits.default_thread_count * values_per_thread)
        lowered.add_launch(node, kernel, views, group_count=group_count, parameters=parameters)
