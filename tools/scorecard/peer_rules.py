"""Other tools' rules for accepting an output, at their default tolerances."""

from collections.abc import Callable, Set

import numpy as np

from ttsconform.fixtures.ops.encoding import Array
from ttsconform.fixtures.ops.precision import Format

# (actual, expected, the op or None for a stage, the output's format) -> whether the output is accepted
type PeerRule = Callable[[Array, Array, str | None, Format], bool]

# ggml's test-backend-ops has separate limits for matrix products, flash attention and whole models.
GGML_MAX_NMSE_BY_OP = {"linear": 5e-4, "conv1d": 5e-4, "attention": 5e-4, None: 2e-3}
GGML_DEFAULT_MAX_NMSE = 1e-7
GGML_VULKAN_MAX_ERROR = 0.01
MIN_COSINE_SIMILARITY = 0.999
TORCH_RTOL_BY_FORMAT = {"f32": 1.3e-6, "f16": 1e-3, "bf16": 1.6e-2}


def _passes_ggml_nmse(actual: Array, expected: Array, op: str | None, output_format: Format) -> bool:
    max_nmse = GGML_MAX_NMSE_BY_OP.get(op, GGML_DEFAULT_MAX_NMSE)
    return bool(np.square(actual - expected).sum() <= max_nmse * np.square(expected).sum())


def _passes_ggml_vulkan_check(actual: Array, expected: Array, op: str | None, output_format: Format) -> bool:
    # NaN or infinity in `actual` makes the mean fail the comparison too.
    return bool(np.mean(np.abs(actual - expected) / np.maximum(1, np.abs(expected))) <= GGML_VULKAN_MAX_ERROR)


def _passes_cosine_similarity(actual: Array, expected: Array, op: str | None, output_format: Format) -> bool:
    norm_product = np.linalg.norm(actual) * np.linalg.norm(expected)
    if norm_product == 0:
        return np.array_equal(actual, expected)
    return bool(np.vdot(actual, expected) >= MIN_COSINE_SIMILARITY * norm_product)


def _passes_onnx_backend_test(actual: Array, expected: Array, op: str | None, output_format: Format) -> bool:
    return np.allclose(actual, expected, rtol=2**-6 if output_format == "bf16" else 1e-3, atol=1e-7)


def _passes_polygraphy(actual: Array, expected: Array, op: str | None, output_format: Format) -> bool:
    # An element fails only if it exceeds both the absolute and the relative tolerance.
    return bool((np.abs(actual - expected) <= 1e-5 * np.maximum(1, np.abs(expected))).all())


def _passes_assert_close(actual: Array, expected: Array, op: str | None, output_format: Format) -> bool:
    return np.allclose(actual, expected, rtol=TORCH_RTOL_BY_FORMAT[output_format], atol=1e-5)


PEER_RULES: dict[str, PeerRule] = {
    "ggml NMSE": _passes_ggml_nmse,
    "ggml Vulkan check": _passes_ggml_vulkan_check,
    "cosine 0.999": _passes_cosine_similarity,
    "ONNX backend test": _passes_onnx_backend_test,
    "Polygraphy": _passes_polygraphy,
    "assert_close": _passes_assert_close,
}


def find_rejecting_rules(
    actual: Array,
    expected: Array,
    op: str | None,
    output_format: Format,
    skipped_rules: Set[str] = frozenset(),
) -> set[str]:
    """Return the names of the rules that reject `actual`. Those in `skipped_rules` are not evaluated."""
    if actual.shape != expected.shape:
        return set(PEER_RULES)
    actual = actual.astype(np.float64)
    with np.errstate(all="ignore"):
        return {
            name
            for name, is_accepted in PEER_RULES.items()
            if name not in skipped_rules and not is_accepted(actual, expected, op, output_format)
        }
