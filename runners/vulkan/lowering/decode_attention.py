"""Lower the attention of one new row, fused with its norms, RoPE and KV writes."""

import numpy as np

from ttsconform.fixtures.ops.encoding import Array
from ttsconform.runners.vulkan.arithmetic import ceil_div, round_up_to_power_of_two
from ttsconform.runners.vulkan.lowering.attention import emit_split_merge
from ttsconform.runners.vulkan.lowering.fusion import FusedNode
from ttsconform.runners.vulkan.lowering.lowered_graph import MAX_LOOP_ITERATIONS, LoweredGraph
from ttsconform.runners.vulkan.lowering.movement import prepare_cache_output
from ttsconform.runners.vulkan.lowering.row_ops import compute_rope_frequencies
from ttsconform.runners.vulkan.tensors import TensorView, VulkanTensor
from ttsconform.runners.vulkan.traits import VulkanTraits

_KEY_BATCH_SIZE = 4  # the keys that a cluster processes in one iteration
_MAX_UNSPLIT_ITERATIONS = 3  # with more, splitting the keys saves more time than the merge costs


def lower_decode_attention(lowered: LoweredGraph, fused: FusedNode) -> None:
    """Lower an attention that has `qkv_producers` to one launch, and a merge if its keys are split."""
    node = fused.node
    q, k, v = fused.qkv_producers
    assert q.input_norm and k.input_norm and k.cache_write
    _, width = lowered.get_shape(node.output)
    key_count, kv_width = lowered.get_shape(k.output)
    head_dim = node.attrs["head_dim"]
    head_count = width // head_dim
    thread_count, cluster_size = _choose_thread_counts(lowered.traits, head_dim, key_count)
    iteration_count = ceil_div(key_count, thread_count // cluster_size * _KEY_BATCH_SIZE)
    split_count = _choose_split_count(lowered.traits, head_count, iteration_count)
    if split_count == 1:
        output = lowered.get_tensor(node.output)
    else:
        output = VulkanTensor(f"splits of {node.output}", split_count * head_count * (head_dim + 2))
    gain_names = (q.input_norm.roles["gain"], k.input_norm.roles["gain"])

    def pack_gains_and_frequencies() -> Array:
        gains = [lowered.weights[name] for name in gain_names]
        return np.concatenate([*gains, compute_rope_frequencies(q.node)])

    tensors = {
        "y": output,
        "q": lowered.get_tensor(q.input_name),
        "new_k": lowered.get_tensor(k.input_name),
        "new_v": lowered.get_tensor(v.node.roles["rows"]),
        "positions": lowered.get_tensor(node.roles["positions"]),
        "k_cache": prepare_cache_output(lowered, k.cache_write),
        "v_cache": prepare_cache_output(lowered, v.node),
        "gains": lowered.get_constant_tensor(
            ("gains", *gain_names, q.node.attrs["theta"]),
            pack_gains_and_frequencies,
            element_count=2 * head_dim + head_dim // 2,
        ),
    }
    views = {name: TensorView(tensor, 0, tensor.element_count) for name, tensor in tensors.items()}
    kernel = lowered.specialize_shader(
        "decode_attention",
        THREAD_COUNT=thread_count,
        CLUSTER_SIZE=cluster_size,
        KEY_BATCH_SIZE=_KEY_BATCH_SIZE,
        HEAD_DIM=head_dim,
        PARTIAL=split_count > 1,
    )
    parameters = {
        "kv_head_count": kv_width // head_dim,
        "heads_per_kv_head": width // kv_width,
        "key_count": key_count,
        "keys_per_split": ceil_div(key_count, split_count),
        "scale": head_dim**-0.5,
        "eps": q.norm_eps,
    }
    lowered.add_launch(node, kernel, views, group_count=head_count * split_count, parameters=parameters)
    if split_count > 1:
        emit_split_merge(lowered, node, output, split_count)


def _choose_thread_counts(traits: VulkanTraits, head_dim: int, key_count: int) -> tuple[int, int]:
    """Return the workgroup size and the cluster size. One iteration covers all keys, if the limits allow."""
    cluster_size = min(head_dim // 4, traits.subgroup_size, 16)
    max_cluster_count = 2 * round_up_to_power_of_two(traits.shared_memory_bytes // (16 * head_dim))
    max_thread_count = min(512, traits.max_thread_count, max_cluster_count * cluster_size)
    preferred_cluster_count = round_up_to_power_of_two(ceil_div(key_count, _KEY_BATCH_SIZE))
    thread_count = min(preferred_cluster_count * cluster_size, max_thread_count)
    return max(thread_count, head_dim, traits.subgroup_size), cluster_size


def _choose_split_count(traits: VulkanTraits, head_count: int, iteration_count: int) -> int:
    if iteration_count <= _MAX_UNSPLIT_ITERATIONS:
        return 1
    split_count = min(iteration_count, ceil_div(traits.processor_count, head_count))
    return max(split_count, ceil_div(iteration_count, MAX_LOOP_ITERATIONS))
