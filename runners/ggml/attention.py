"""Attention and its KV cache, as in llama.cpp: the cache is f16 and padded, and the host builds the mask."""

from dataclasses import replace
from math import sqrt

import numpy as np

from ttsconform.fixtures.ops.encoding import Array
from ttsconform.fixtures.ops.graph import Graph
from ttsconform.fixtures.ops.schemas import Shape
from ttsconform.runners.ggml.api import GGML_TYPES, PRECISION_F32
from ttsconform.runners.ggml.builder import GgmlBuilder, GgmlTensor
from ttsconform.runners.protocol import Unsupported

# Older kernels abort unless the number of keys, and of the mask's query rows, is a multiple of these.
KEY_COUNT_MULTIPLE = 256
QUERY_COUNT_MULTIPLE = 64
# The head sizes for which every backend has a flash kernel. Older CUDA builds accept others, then abort.
FLASH_HEAD_DIMS = (64, 80, 96, 112, 128, 256)
LONG_CACHE_FACTOR = 20  # in the `cache-view` mode, the cache's capacity over its used rows
CACHE_ROLES = ("cache", "k", "v")


def find_cache_leaves(graph: Graph) -> set[str]:
    """Return the leaves that only attention reads, whether before or after `kv_write` updates them."""
    non_cache_names: set[str] = set()
    for node in reversed(graph.nodes):
        is_read_by_other_op = node.schema.overwrites_cache and node.output in non_cache_names
        for role, name in node.roles.items():
            if is_read_by_other_op or role not in CACHE_ROLES:
                non_cache_names.add(name)
    return set(graph.leaves) - non_cache_names


def add_cache_leaf(builder: GgmlBuilder, name: str, shape: Shape) -> GgmlTensor:
    """Return the graph's leaf `name` as an f16 cache, padded with rows of zeros."""
    row_count, width = shape
    padding = -row_count % KEY_COUNT_MULTIPLE
    return builder.add_leaf(
        name, (row_count + padding, width), "f16", lambda values: np.pad(values, ((0, padding), (0, 0)))
    )


def lower_kv_write(builder: GgmlBuilder, cache: GgmlTensor, rows: GgmlTensor, positions: str) -> GgmlTensor:
    """Write `rows` into `cache` in place. `positions` is the name of the input with the row indices."""
    if cache.dtype != "f16":
        cache = builder.copy(cache)  # another op reads this tensor, and needs it unchanged in every run
    indices = builder.add_leaf(positions, rows.shape[:1], "i64")
    result = builder.emit("set_rows", cache, rows, indices, dtype=cache.dtype)
    return replace(result, in_place_target=cache.in_place_target or cache.pointer)


def lower_attention(
    builder: GgmlBuilder,
    q: GgmlTensor,
    k: GgmlTensor,
    v: GgmlTensor,
    positions: str,
    *,
    head_dim: int,
    window: int,
) -> GgmlTensor:
    """Emit flash attention where possible, or else two products and a softmax.

    `positions` is the name of the input from which the host builds the mask.
    """
    k = _convert_to_cache(builder, k)
    v = _convert_to_cache(builder, v)
    row_count = q.shape[0]
    key_count = k.shape[0]
    mask = _add_mask_leaf(builder, positions, row_count=row_count, key_count=key_count, window=window)
    scale = 1 / sqrt(head_dim)
    q = _split_heads(builder, q, head_dim)
    split_keys = _view_long_cache if builder.device.mode == "cache-view" else _split_heads
    k = split_keys(builder, k, head_dim)
    v = _split_heads(builder, v, head_dim)
    head_count = q.shape[0]
    if builder.device.mode not in ("plain-attention", "cache-view") and head_dim in FLASH_HEAD_DIMS:
        shape = (row_count, head_count, head_dim)
        result = builder.emit("flash_attn_ext", q, k, v, mask, scale, 0.0, 0.0, shape=shape)
        builder.api.flash_attn_ext_set_prec(result.pointer, PRECISION_F32)
        return result
    scores = builder.emit("mul_mat", k, q, shape=(head_count, row_count, key_count))
    builder.api.mul_mat_set_prec(scores.pointer, PRECISION_F32)
    probabilities = builder.emit("soft_max_ext", scores, mask, scale, 0.0)
    transposed_values = builder.copy(builder.swap_axes(v, -1))
    heads = builder.emit("mul_mat", transposed_values, probabilities, shape=q.shape)
    return builder.copy(builder.swap_axes(heads, -2))


def _split_heads(builder: GgmlBuilder, x: GgmlTensor, head_dim: int) -> GgmlTensor:
    """Return a [head, row, head_dim] view of the matrix `x`."""
    row_count, width = x.shape
    return builder.swap_axes(builder.reshape(x, row_count, width // head_dim, head_dim), -2)


def _view_long_cache(builder: GgmlBuilder, cache: GgmlTensor, head_dim: int) -> GgmlTensor:
    """Return the leaf `cache` as a [head, row, head_dim] view of a cache with more rows in each head."""
    binding = next((each for each in builder.leaf_bindings.values() if each.tensor == cache), None)
    if not binding:
        raise Unsupported("the cache-view mode needs keys that are an input of the graph")
    row_count, width = cache.shape
    shape = (width // head_dim, LONG_CACHE_FACTOR * row_count, head_dim)

    def build_long_cache(values: Array) -> Array:
        heads = binding.convert(values).reshape(row_count, -1, head_dim).swapaxes(0, 1)
        return np.pad(heads, ((0, 0), (0, shape[1] - row_count), (0, 0)))

    long_cache = builder.add_leaf(binding.source_name, shape, "f16", build_long_cache)
    return builder.view_first_rows(long_cache, row_count)


def _convert_to_cache(builder: GgmlBuilder, x: GgmlTensor) -> GgmlTensor:
    if x.dtype == "f16":
        return x
    row_count, width = x.shape
    padding = -row_count % KEY_COUNT_MULTIPLE
    if padding:
        x = builder.emit("pad", x, 0, padding, 0, 0, shape=(row_count + padding, width))
    return builder.emit("cast", x, GGML_TYPES["f16"], dtype="f16")


def _add_mask_leaf(
    builder: GgmlBuilder, positions: str, *, row_count: int, key_count: int, window: int
) -> GgmlTensor:
    padding = -row_count % QUERY_COUNT_MULTIPLE
    shape = (row_count + padding, key_count)

    def build_mask(position_values: Array) -> Array:
        distance = position_values[:, None] - np.arange(key_count, dtype=np.int32)
        mask = np.full(shape, -np.inf, np.float16)
        mask[:row_count][(distance >= 0) & (distance < (window or np.inf))] = 0
        return mask

    return builder.add_leaf(positions, shape, "f16", build_mask, variant=f"window {window}")
