"""Lower norms and RoPE. One cluster of threads processes each row, or each head."""

from math import prod

import numpy as np

from ttsconform.fixtures.ops.encoding import Array
from ttsconform.fixtures.ops.graph import Node
from ttsconform.runners.protocol import TooLarge
from ttsconform.runners.vulkan.arithmetic import ceil_div, round_up_to_power_of_two
from ttsconform.runners.vulkan.lowering.fusion import FusedNode
from ttsconform.runners.vulkan.lowering.lowered_graph import MAX_LOOP_ITERATIONS, LoweredGraph
from ttsconform.runners.vulkan.lowering.movement import prepare_cache_output
from ttsconform.runners.vulkan.tensors import AccessPattern
from ttsconform.runners.vulkan.traits import VulkanTraits


def lower_norm(lowered: LoweredGraph, fused: FusedNode) -> None:
    """Lower an RMS norm or a layer norm."""
    node = fused.node
    (width,) = lowered.get_shape(node.roles["gain"])
    output = lowered.get_tensor(node.output)
    accesses = {role: AccessPattern(lowered.get_tensor(name), {}, width) for role, name in node.roles.items()}
    accesses["x"] = AccessPattern(lowered.get_tensor(node.inputs[0]), {"row": width}, width)
    accesses["y"] = AccessPattern(output, {"row": width}, width)
    thread_count, cluster_size = _choose_thread_counts(lowered.traits, item_count=ceil_div(width, 4))
    kernel = lowered.specialize_shader(
        "norm",
        THREAD_COUNT=thread_count,
        CLUSTER_SIZE=cluster_size,
        ALIGNED=width % 4 == 0,
        CENTRED=node.op == "layer_norm",
    )
    for ranges, views in lowered.partition_work(accesses, row=prod(lowered.get_shape(node.output)) // width):
        row_count = len(ranges["row"])
        group_count = ceil_div(row_count * cluster_size, thread_count)
        parameters = {"row_count": row_count, "width": width, "eps": float(node.attrs["eps"])}
        lowered.add_launch(node, kernel, views, group_count=group_count, parameters=parameters)


def compute_rope_frequencies(node: Node) -> Array:
    """Compute the rotation per position, in radians, of each feature pair of the RoPE `node`."""
    pair_count = node.attrs["head_dim"] // 2
    return np.asarray(node.attrs["theta"] ** -(np.arange(pair_count) / pair_count), np.float32)


def lower_rope(lowered: LoweredGraph, fused: FusedNode) -> None:
    """Lower a RoPE, with its fused norm and KV write, if any."""
    node = fused.node
    total_row_count, width = lowered.get_shape(node.output)
    pair_count = node.attrs["head_dim"] // 2
    head_count = width // (2 * pair_count)
    frequencies = lowered.get_constant_tensor(
        ("frequencies", node.attrs["theta"], pair_count),
        lambda: compute_rope_frequencies(node),
        element_count=pair_count,
    )
    if fused.cache_write:
        output = prepare_cache_output(lowered, fused.cache_write)
        output_access = AccessPattern(output, {}, output.element_count)
    else:
        output = lowered.get_tensor(node.output)
        output_access = AccessPattern(output, {"row": width}, width)
    accesses = {
        "y": output_access,
        "x": AccessPattern(lowered.get_tensor(fused.input_name), {"row": width}, width),
        "positions": AccessPattern(lowered.get_tensor(node.roles["positions"]), {"row": 1}),
        "frequencies": AccessPattern(frequencies, {}, pair_count),
    }
    if fused.input_norm:
        gain = lowered.get_tensor(fused.input_norm.roles["gain"])
        accesses["gain"] = AccessPattern(gain, {}, 2 * pair_count)
    thread_count, cluster_size = _choose_thread_counts(lowered.traits, item_count=pair_count)
    kernel = lowered.specialize_shader(
        "rope",
        THREAD_COUNT=thread_count,
        CLUSTER_SIZE=cluster_size,
        NORMALISE=bool(fused.input_norm),
        SCATTER=bool(fused.cache_write),
    )
    for ranges, views in lowered.partition_work(accesses, row=total_row_count):
        row_count = len(ranges["row"])
        parameters = {
            "row_count": row_count,
            "head_count": head_count,
            "half_head_dim": pair_count,
            "cache_row_count": output.element_count // width,
            "eps": fused.norm_eps,
        }
        lowered.add_launch(
            node,
            kernel,
            views,
            group_count=ceil_div(row_count * head_count * cluster_size, thread_count),
            parameters=parameters,
            traffic_bytes=8 * row_count * width,
        )


def _choose_thread_counts(traits: VulkanTraits, item_count: int) -> tuple[int, int]:
    """Return the workgroup size and the cluster size, for clusters that loop over `item_count` items."""
    max_cluster_size = min(traits.max_thread_count, 256)
    preferred_size = traits.subgroup_size if traits.is_software else max_cluster_size
    cluster_size = min(round_up_to_power_of_two(item_count), preferred_size)
    if item_count > cluster_size * MAX_LOOP_ITERATIONS:
        cluster_size = max_cluster_size
    if item_count > cluster_size * MAX_LOOP_ITERATIONS:
        raise TooLarge("a row is too wide for one workgroup")
    return max(cluster_size, traits.default_thread_count), cluster_size
