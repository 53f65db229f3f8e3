"""Lower attention: distribute its queries and keys over threads and workgroups."""

from typing import NamedTuple

from ttsconform.fixtures.ops.graph import Node
from ttsconform.runners.protocol import TooLarge
from ttsconform.runners.vulkan.arithmetic import ceil_div, round_up_to_power_of_two
from ttsconform.runners.vulkan.lowering.fusion import FusedNode
from ttsconform.runners.vulkan.lowering.lowered_graph import MAX_LOOP_ITERATIONS, LoweredGraph
from ttsconform.runners.vulkan.tensors import AccessPattern, VulkanTensor
from ttsconform.runners.vulkan.traits import VulkanTraits

_UNLIMITED_WINDOW = 2**30


class AttentionLaunchConfig(NamedTuple):
    """The workgroup layout of attention.comp. Each field sets the constant of that name in upper case."""

    thread_count: int
    cluster_size: int  # the threads over which one head is spread
    query_count: int  # per cluster
    key_batch_size: int  # the keys that a cluster processes in one iteration
    key_cluster_count: int  # the clusters over which the keys of the same queries are spread

    @property
    def queries_per_group(self) -> int:
        """The number of queries that one workgroup processes."""
        return self.thread_count // self.cluster_size // self.key_cluster_count * self.query_count

    @property
    def constants(self) -> dict[str, int]:
        """The fields, as specialization constants."""
        return {name.upper(): value for name, value in self._asdict().items()}


def lower_attention(lowered: LoweredGraph, fused: FusedNode) -> None:
    """Lower an attention. If its keys are split over workgroups, a second kernel merges the splits."""
    node = fused.node
    traits = lowered.traits
    q, k, v, positions = map(lowered.get_tensor, node.inputs)
    total_row_count, width = lowered.get_shape(node.inputs[0])
    total_key_count, kv_width = lowered.get_shape(node.inputs[1])
    head_dim = int(node.attrs["head_dim"])
    heads_per_kv_head = width // kv_width
    kv_head_count = kv_width // head_dim
    window = min(node.attrs["window"], _UNLIMITED_WINDOW) if node.attrs["window"] else _UNLIMITED_WINDOW

    config = _choose_launch_config(traits, total_row_count * heads_per_kv_head, total_key_count, head_dim)
    quads_per_lane = ceil_div(head_dim, 4 * config.cluster_size)
    if config.thread_count * 16 * (quads_per_lane + 1) > traits.shared_memory_bytes:
        config = config._replace(key_cluster_count=1)  # merging key clusters needs that much shared memory

    def count_groups(row_count: int) -> int:
        return kv_head_count * ceil_div(row_count * heads_per_kv_head, config.queries_per_group)

    if window < total_key_count:
        preferred_split_count = 1
    else:
        preferred_split_count = _choose_split_count(
            traits, config, count_groups(total_row_count), total_key_count
        )
    keys_per_split = min(
        ceil_div(total_key_count, preferred_split_count),
        MAX_LOOP_ITERATIONS * config.key_batch_size,
        max(1, traits.max_binding_bytes // (8 * kv_width)),
    )
    split_count = ceil_div(total_key_count, keys_per_split)
    if split_count > MAX_LOOP_ITERATIONS:
        raise TooLarge(f"{node.output} has too many keys ({total_key_count:,})")

    if split_count == 1:
        split_width = width
        output = lowered.get_tensor(node.output)
    else:
        split_width = width // head_dim * (head_dim + 2)  # each head also has a maximum score and a total
        output = VulkanTensor(f"splits of {node.output}", total_row_count * split_count * split_width)
    output_stride = split_count * split_width
    cache_stride = keys_per_split * kv_width
    accesses = {
        "y": AccessPattern(output, {"row": output_stride, "split": split_width}, split_width),
        "q": AccessPattern(q, {"row": width}, width),
        "k": AccessPattern(k, {"split": cache_stride}, cache_stride),
        "v": AccessPattern(v, {"split": cache_stride}, cache_stride),
        "positions": AccessPattern(positions, {"row": 1}),
    }
    kernel = lowered.specialize_shader(
        "attention", **config.constants, HEAD_DIM=head_dim, ALIGNED=head_dim % 4 == 0, PARTIAL=split_count > 1
    )
    for ranges, views in lowered.partition_work(accesses, row=total_row_count, split=split_count):
        row_count = len(ranges["row"])
        first_key = ranges["split"].start * keys_per_split
        key_count = min(total_key_count - first_key, len(ranges["split"]) * keys_per_split)
        parameters = {
            "row_count": row_count,
            "kv_head_count": kv_head_count,
            "heads_per_kv_head": heads_per_kv_head,
            "split_count": len(ranges["split"]),
            "keys_per_split": keys_per_split,
            "y_stride": output_stride,
            "first_key": first_key,
            "key_count": key_count,
            "window": window,
            "scale": head_dim**-0.5,
        }
        # Four times the real FLOPs, because the kernel has a quarter of a matrix product's throughput.
        flops = 16 * row_count * width * min(key_count, window)
        group_count = count_groups(row_count) * len(ranges["split"])
        lowered.add_launch(node, kernel, views, group_count=group_count, parameters=parameters, flops=flops)
    if split_count > 1:
        emit_split_merge(lowered, node, output, split_count)


def emit_split_merge(lowered: LoweredGraph, node: Node, splits: VulkanTensor, split_count: int) -> None:
    """Emit launches that merge the partial results in `splits` into the output of the attention `node`."""
    row_count, width = lowered.get_shape(node.output)
    head_dim = node.attrs["head_dim"]
    input_stride = splits.element_count // row_count
    accesses = {
        "y": AccessPattern(lowered.get_tensor(node.output), {"row": width}, width),
        "x": AccessPattern(splits, {"row": input_stride}, input_stride),
    }
    kernel = lowered.specialize_shader("merge")
    for ranges, views in lowered.partition_work(accesses, row=row_count):
        element_count = len(ranges["row"]) * width
        parameters = {
            "element_count": element_count,
            "head_count": width // head_dim,
            "head_dim": head_dim,
            "split_count": split_count,
            "scale": head_dim**-0.5,
        }
        group_count = ceil_div(element_count, lowered.traits.default_thread_count)
        lowered.add_launch(node, kernel, views, group_count=group_count, parameters=parameters)


def _choose_launch_config(
    traits: VulkanTraits, queries_per_kv_head: int, key_count: int, head_dim: int
) -> AttentionLaunchConfig:
    quad_count = round_up_to_power_of_two(ceil_div(head_dim, 4))
    if traits.subgroup_size == 1:
        # Without subgroups a cluster reduces through shared memory, which a large one would do too often.
        cluster_size = min(quad_count, 4)
        return AttentionLaunchConfig(
            thread_count=64,
            cluster_size=cluster_size,
            query_count=1,
            key_batch_size=2,
            key_cluster_count=1 if queries_per_kv_head >= 16 else 16 // cluster_size,
        )
    cluster_size = min(quad_count, traits.subgroup_size)
    if traits.is_software:
        return AttentionLaunchConfig(
            thread_count=traits.subgroup_size,
            cluster_size=cluster_size,
            query_count=2 if queries_per_kv_head <= 64 else 8,
            key_batch_size=2,
            key_cluster_count=traits.subgroup_size // cluster_size,
        )
    if queries_per_kv_head <= 32:
        thread_count = min(traits.max_thread_count, traits.default_thread_count if key_count <= 32 else 512)
        return AttentionLaunchConfig(
            thread_count=thread_count,
            cluster_size=cluster_size,
            query_count=1,
            key_batch_size=4 if key_count <= 32 else 8,
            key_cluster_count=thread_count // cluster_size,
        )
    return AttentionLaunchConfig(
        thread_count=traits.default_thread_count,
        cluster_size=min(ceil_div(quad_count, 2), traits.subgroup_size),
        query_count=4,
        key_batch_size=2,
        key_cluster_count=4,
    )


def _choose_split_count(
    traits: VulkanTraits, config: AttentionLaunchConfig, group_count: int, key_count: int
) -> int:
    """Choose how many workgroups share a query's keys. Few workgroups with many keys leave a device idle."""
    if traits.is_software or key_count <= 256:  # the merge would cost more than the split saves
        return 1
    occupancy_limit = 2 * traits.processor_count // group_count
    key_limit = key_count // (2 * config.key_batch_size * config.key_cluster_count)
    return max(1, min(occupancy_limit, key_limit, 32))
