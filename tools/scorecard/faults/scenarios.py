"""Faults that depend on a length, a call history or a memory layout. Each scenario detects one or more."""

import weakref
from functools import partial
from typing import Any

import numpy as np

from ttsconform.fixtures.ops.encoding import Array
from ttsconform.fixtures.ops.graph import Graph, Node
from ttsconform.suites.cases.probes import GRID_LIMIT
from ttsconform.tools.scorecard import engine
from ttsconform.tools.scorecard.arithmetic import (
    INT8_BLOCK_SIZE,
    INT8_CONTRACT,
    round_to_int8_blocks,
    wrap_kernel,
)
from ttsconform.tools.scorecard.faults.failures import abort_process
from ttsconform.tools.scorecard.variant import EngineVariant, create_value_fault

_states_by_tensor_id: dict[int, dict[str, Any]] = {}
_first_positions_by_shape: dict[tuple[int, int], Array] = {}
_scratch_buffer = np.zeros(1, np.float32)
_leaked_buffers: list[Array] = []


def _get_program_state(tensor: Array) -> dict[str, Any]:
    """Return a kernel's state for the loaded program that owns `tensor`. It is freed with the tensor."""
    if id(tensor) not in _states_by_tensor_id:
        weakref.finalize(tensor, _states_by_tensor_id.pop, id(tensor))
    return _states_by_tensor_id.setdefault(id(tensor), {})


def _has_producer(producer_op: str, graph: Graph, node: Node) -> bool:
    return any(other.op == producer_op and other.output == node.inputs[0] for other in graph.nodes)


def _skip_single_sample_tile(y: Array) -> Array:
    if y.shape[-1] % 64 == 1:
        y[..., -1] = 0
    return y


def _repeat_first_batch_item(x: Array) -> Array:
    return x[[0] * len(x)] if x.ndim == 3 else x


def _convolve_unless_short(x: Array, weight: Array, *bias: Array, **attrs: Any) -> Array:
    y = engine.run_conv1d(x, weight, *bias, **attrs)
    return y if x.shape[-1] >= weight.shape[-1] else np.zeros_like(y)


def _quantize_without_zero_check(x: Array) -> Array:
    peaks = np.abs(x.reshape(-1, INT8_BLOCK_SIZE)).max(axis=1, keepdims=True)
    one_or_nan = (peaks / peaks).repeat(INT8_BLOCK_SIZE, axis=1).reshape(x.shape)
    return np.asarray(round_to_int8_blocks(x) * one_or_nan)


def _map_heads_by_shift(q: Array, k: Array, v: Array, positions: Array, *, head_dim: int, window: int) -> Any:
    head_count = q.shape[1] // head_dim
    kv_head_count = k.shape[1] // head_dim
    shift = (head_count // kv_head_count).bit_length() - 1
    kv_head_indices = (np.arange(head_count) >> shift) % kv_head_count

    def gather_heads(rows: Array) -> Array:
        return rows.reshape(len(rows), kv_head_count, head_dim)[:, kv_head_indices].reshape(len(rows), -1)

    return engine.run_attention(
        q, gather_heads(k), gather_heads(v), positions, head_dim=head_dim, window=window
    )


def _attend_with_first_mask(q: Array, k: Array, v: Array, positions: Array, **attrs: Any) -> Any:
    first_positions = _first_positions_by_shape.setdefault((len(q), len(k)), positions)
    return engine.run_attention(q, k, v, first_positions, **attrs)


def _attend_from_position_zero(q: Array, k: Array, v: Array, positions: Array, **attrs: Any) -> Any:
    if len(q) > 1:
        positions = positions - positions[0]
    return engine.run_attention(q, k, v, positions, **attrs)


def _skip_last_cache_row(cache: Array, rows: Array, positions: Array) -> Array:
    is_written = positions < len(cache) - 1
    return engine.run_kv_write(cache, rows[is_written], positions[is_written])


def _look_up_previous_ids(weight: Array, ids: Array) -> Any:
    state = _get_program_state(weight)
    previous_ids = state.get("ids", ids)
    state["ids"] = ids
    return weight[previous_ids if previous_ids.shape == ids.shape else ids]


def _normalize_from_stale_buffer(x: Array, gain: Array, *, eps: float) -> Any:
    """Corrupt the input of every program that has fewer rows than one that ran later."""
    state = _get_program_state(gain)
    if not state:
        state["row_count"] = len(x)
        for other_state in _states_by_tensor_id.values():
            if other_state.get("row_count", len(x)) < len(x):
                other_state["is_stale"] = True
    return engine.run_rms_norm(np.roll(x, 1) if state.get("is_stale") else x, gain, eps=eps)


def _scale_through_scratch(x: Array, *, factor: float) -> Array:
    _scratch_buffer[:] = x.flat[0]
    return x * factor


def _average_with_scratch_padding(scores: Array, v: Array) -> Any:
    return engine.compute_softmax_average(scores, v) + 0 * _scratch_buffer


def _leak_buffer(y: Array) -> Array:
    _leaked_buffers.append(np.ones(2**16, np.uint8))
    return y


def _convolve_and_leak_plan(x: Array, weight: Array, *bias: Array, **attrs: Any) -> Array:
    state = _get_program_state(weight)
    if not state:
        state["plan"] = np.ones(2**18, np.uint8)
        _leaked_buffers.append(state["plan"])
    return engine.run_conv1d(x, weight, *bias, **attrs)


def _copy_cache_for_each_row(q: Array, k: Array, v: Array, positions: Array, **attrs: Any) -> Any:
    _get_program_state(k)["copies"] = np.ones((len(q), k.size), np.float32)
    return engine.run_attention(q, k, v, positions, **attrs)


def _slice_one_row_late(x: Array, *, start: int, stop: int) -> Array:
    shift = -1 if start > 128 else 0
    return engine.run_slice(np.roll(x, shift, axis=0), start=start, stop=stop)


FAULTS = (
    create_value_fault(
        "tile-tail",
        "snake",
        "a last tile of one sample is skipped",
        wrap_kernel("snake", transform_output=_skip_single_sample_tile),
    ),
    create_value_fault(
        "batch-stride",
        "conv_transpose1d",
        "each item of a batch reads the first item",
        wrap_kernel("conv_transpose1d", transform_inputs=_repeat_first_batch_item, input_count=1),
    ),
    EngineVariant(
        "long-copy",
        "it aborts on more than 65,535 blocks of 32 samples",
        {"transpose": abort_process},
        node_filter=lambda graph, node: max(graph.specs[node.output].shape) > GRID_LIMIT * 32,
        expected_verdicts=("crash",),
    ),
    create_value_fault(
        "one-frame", "conv1d", "an input shorter than the kernel gives zeros", _convolve_unless_short
    ),
    create_value_fault(
        "nan-at-zero",
        "gelu",
        "it computes a sign as x / |x|",
        lambda x: engine.run_gelu(x) * (x / abs(x)) ** 2,
    ),
    create_value_fault(
        "silent-block",
        "linear",
        "quantizing a silent block of activations divides by zero",
        wrap_kernel("linear", transform_inputs=_quantize_without_zero_check, input_count=1),
        contract=INT8_CONTRACT,
        weight_type="q8_0",
    ),
    create_value_fault(
        "group-of-five", "attention", "the key head's index is computed by a bit shift", _map_heads_by_shift
    ),
    create_value_fault(
        "baked-mask",
        "attention",
        "a replayed graph keeps the mask of its first position",
        _attend_with_first_mask,
    ),
    create_value_fault(
        "suffix-mask",
        "attention",
        "several queries are assumed to start at position 0",
        _attend_from_position_zero,
    ),
    create_value_fault(
        "full-cache", "kv_write", "the cache's last row is never written", _skip_last_cache_row
    ),
    create_value_fault(
        "2048-keys",
        "attention",
        "keys after the first 2,048 are ignored",
        lambda q, k, v, positions, **attrs: engine.run_attention(q, k[:2048], v[:2048], positions, **attrs),
    ),
    EngineVariant(
        "graph-overflow",
        "it aborts on a prompt of over 900 tokens",
        {"kv_write": abort_process},
        node_filter=lambda graph, node: graph.specs[node.inputs[1]].shape[0] > 900,
        expected_verdicts=("crash",),
    ),
    create_value_fault(
        "fused-gate",
        "mul",
        "when fused with the preceding SiLU, it rounds to f16",
        wrap_kernel("mul", transform_inputs=engine.round_to_f16),
        node_filter=partial(_has_producer, "silu"),
    ),
    create_value_fault(
        "view-offset",
        "conv1d",
        "it ignores a view's offset, and so reads one row early",
        wrap_kernel("conv1d", transform_inputs=lambda x: np.roll(x, 1, axis=0), input_count=1),
        node_filter=partial(_has_producer, "slice"),
    ),
    create_value_fault(
        "seam-trim", "slice", "a chunk's context is trimmed one sample late", _slice_one_row_late
    ),
    create_value_fault(
        "late-upload",
        "embedding",
        "it runs before its upload completes, on the previous request's ids",
        _look_up_previous_ids,
    ),
    create_value_fault(
        "freed-buffer",
        "rms_norm",
        "a larger graph reallocates the buffer that it points into",
        _normalize_from_stale_buffer,
    ),
    EngineVariant(
        "dirty-padding",
        "attention masks its uninitialized padding by multiplying it by zero",
        {
            "attention": wrap_kernel("attention", average_values=_average_with_scratch_padding),
            "scale": _scale_through_scratch,
        },
        expected_verdicts=("wrong",),
    ),
    EngineVariant(
        "cache-for-each-row",
        "a prefill holds a copy of the cache for each row",
        {"attention": _copy_cache_for_each_row},
        node_filter=lambda graph, node: node.inputs[1] not in graph.leaves,
        expected_verdicts=("leak",),
    ),
    EngineVariant(
        "leak-each-call",
        "each call leaks 64 KiB",
        {"kv_write": wrap_kernel("kv_write", transform_output=_leak_buffer)},
        expected_verdicts=("leak",),
    ),
    EngineVariant(
        "leak-each-shape",
        "no plan is ever evicted",
        {"conv1d": _convolve_and_leak_plan},
        expected_verdicts=("leak",),
    ),
)
