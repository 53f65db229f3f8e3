"""Faults that read or return the wrong elements: trims, strides, views and chunk boundaries."""

from typing import Any

import numpy as np

from ttsconform.fixtures.ops.encoding import Array
from ttsconform.tools.scorecard import engine
from ttsconform.tools.scorecard.arithmetic import wrap_kernel
from ttsconform.tools.scorecard.variant import create_value_fault

CHUNK_SAMPLE_COUNT = 4096


def _trim_opposite_side(*inputs: Array, trim_left: int, trim_right: int, **attrs: Any) -> Array:
    return engine.run_conv_transpose1d(*inputs, trim_left=trim_right, trim_right=trim_left, **attrs)


def _drop_last_sample(y: Array) -> Array:
    return y[..., : max(1000, y.shape[-1] - 1)]


def _convolve_chunks_without_context(x: Array, *weights: Array, **attrs: Any) -> Array:
    chunks = np.split(x, range(CHUNK_SAMPLE_COUNT, x.shape[-1], CHUNK_SAMPLE_COUNT), axis=-1)
    return np.concatenate([engine.run_conv1d(chunk, *weights, **attrs) for chunk in chunks], axis=-1)


def _convolve_first_group_only(x: Array, weight: Array, *bias: Array, **attrs: Any) -> Array:
    first_group = x[: weight.shape[1]]
    return engine.run_conv1d(np.tile(first_group, (attrs["groups"], 1)), weight, *bias, **attrs)


def _map_heads_by_remainder(q: Array, k: Array, v: Array, positions: Array, **attrs: Any) -> Any:
    group_size = q.shape[1] // k.shape[1]
    return engine.run_attention(q, np.tile(k, group_size), np.tile(v, group_size), positions, **attrs)


def _read_last_id_aligned(weight: Array, ids: Array) -> Any:
    aligned_index = (len(ids) - 1) // 2 * 2
    return weight[np.append(ids[:-1], ids[aligned_index])]


FAULTS = (
    create_value_fault(
        "trim-side",
        "conv_transpose1d",
        "the excess samples are dropped on the wrong side",
        _trim_opposite_side,
    ),
    create_value_fault(
        "short-output",
        "conv_transpose1d",
        "an output of over 1,000 samples lacks its last sample",
        wrap_kernel("conv_transpose1d", transform_output=_drop_last_sample),
    ),
    create_value_fault(
        "chunk-context", "conv1d", "chunks of 4,096 samples get no context", _convolve_chunks_without_context
    ),
    create_value_fault(
        "group-view", "conv1d", "each group's view loses its offset", _convolve_first_group_only
    ),
    create_value_fault(
        "head-order", "attention", "query heads map to key heads by remainder", _map_heads_by_remainder
    ),
    create_value_fault(
        "index-view",
        "embedding",
        "a last id at an unaligned offset is read from the previous index",
        _read_last_id_aligned,
    ),
    create_value_fault(
        "slice-offset",
        "slice",
        "the view's offset is ignored",
        lambda x, **attrs: x[: len(engine.run_slice(x, **attrs))],
    ),
    create_value_fault(
        "concat-overlap",
        "concat",
        "the second input's first row also overwrites the first input's last row",
        lambda a, b: np.concatenate([a[:-1], b[:1], b]),
    ),
)
