"""The arithmetics that ggml's source allows for each node, by backend and weight type.

Each rule names the ggml source that it comes from. No rule depends on a shape: those thresholds change
between releases, so the suite probes which arithmetic is in use.
"""

import re
from collections.abc import Callable
from typing import NamedTuple

from ttsconform.fixtures.ops.graph import BLOCKS, DType, Graph, Node
from ttsconform.fixtures.ops.precision import Contract

type Contracts = tuple[Contract, ...]  # strictest first

F32 = Contract()
TF32_OPERANDS = Contract(operand="tf32")
F16_OPERANDS = Contract(operand="f16")
F16_SUMS = Contract(operand="f16", accumulator="f16")
BF16_OPERANDS = Contract(operand="bf16")
INT8_OPERANDS = Contract(operand="f16", int8_block=32)  # Q8_0 and Q8_1 store each block's scale in f16
INT8_WITH_F16_SUMS = Contract(operand="f16", accumulator="f16", int8_block=32)
# Absolute errors on [-pi, pi]: __sinf in the CUDA guide, the Vulkan spec, and fast math in the Metal spec.
TRIG_ERRORS = {"cpu": 0.0, "cuda": 2.0**-21, "hip": 2.0**-21, "vulkan": 2.0**-11, "metal": 2.0**-13}
DEFAULT_TRIG_ERROR = 2.0**-11  # -cl-fast-relaxed-math in the OpenCL spec, which ggml-opencl sets
PRODUCT_SUMMARIES = {
    "cpu": "Products round activations to the weights' type (int8 if quantized)",
    "cuda": "Products may take TF32, f16 sums with f16 weights, and int8 with quantized ones",
    "hip": "Products may take f16 sums with f16 weights, and int8 or f16 sums with quantized ones",
    "vulkan": "Products may take f16 operands and sums, and int8 with quantized weights",
    "metal": "Products may take f16 operands",
}
DEFAULT_PRODUCT_SUMMARY = (
    "This backend has no rules of its own, so products may take 16-bit operands, f16 sums, "
    "and int8 with quantized weights"
)


class GgmlTraits(NamedTuple):
    """The properties of a backend and its device that determine precision."""

    kind: str
    device_report: str  # the line that ggml logs about the device
    features: frozenset[str]  # the backend's build options

    def may_support(self, capability: str) -> bool:
        """Return False only if the device report says that `capability`, such as "fp16", is absent."""
        return f"{capability}: 0" not in self.device_report

    @property
    def compute_capability(self) -> float | None:
        """The CUDA compute capability, if the device report gives one."""
        match = re.search(r"compute capability (\d+\.\d)", self.device_report)
        return float(match[1]) if match else None


def describe_precision(traits: GgmlTraits) -> str:
    """Summarize the backend's contracts in one sentence."""
    products = PRODUCT_SUMMARIES.get(traits.kind, DEFAULT_PRODUCT_SUMMARY)
    return f"{products}; attention and the KV cache are f16; the rest is f32."


def get_convolution_weight_type(kind: str, op: str, dtype: DType) -> DType:
    """Return the type in which the backend `kind` stores the `dtype` weights of the convolution `op`.

    Engines convert weights to f32 if ggml has no kernel for their type.
    """
    has_f16_kernel = op == "conv1d" or kind in ("cpu", "metal")
    return "f16" if dtype == "f16" and has_f16_kernel else "f32"


def list_contracts(traits: GgmlTraits, graph: Graph, node: Node, mode: str = "") -> Contracts:
    """Return the arithmetics that the backend with `traits` may use for `node` in `mode`."""
    dtype = graph.get_weight_type(node)
    if node.schema.is_convolution:
        dtype = get_convolution_weight_type(traits.kind, node.op, dtype)
    if node.schema.uses_trigonometry:
        return (Contract(trig_error=TRIG_ERRORS.get(traits.kind, DEFAULT_TRIG_ERROR)),)
    list_product_contracts = PRODUCT_RULES.get(traits.kind, _list_default_contracts)
    match node.op:
        case "linear":
            return list_product_contracts(traits, dtype)
        case "conv1d":
            contracts = list_product_contracts(traits, dtype)
            if dtype == "f16":  # im2col has already rounded the signal
                return tuple(dict.fromkeys(F16_OPERANDS if each == F32 else each for each in contracts))
            return contracts
        case "conv_transpose1d" if mode == "col2im":
            return list_product_contracts(traits, dtype)
        case "conv_transpose1d" if traits.kind == "cpu":
            return _list_cpu_contracts(traits, dtype)
        case "attention":
            # GGML_PREC_F32 applies only to the scores: the weighted values may still accumulate in f16.
            return (F16_SUMS if traits.may_support("fp16") else F16_OPERANDS,)
        case "kv_write":
            return (F16_OPERANDS,)
        case "tanh" if traits.kind == "cuda":
            return (TF32_OPERANDS,)  # -use_fast_math selects tanh.approx, accurate to 2^-11
    return (F32,)


def _list_cpu_contracts(traits: GgmlTraits, dtype: DType) -> Contracts:
    """ggml-cpu.c converts activations to each type's `vec_dot_type`. simd-mappings.h has the accumulators."""
    match dtype:
        case "f16":
            return (F16_OPERANDS, F16_SUMS) if "FP16_VA" in traits.features else (F16_OPERANDS,)
        case "bf16":
            return (BF16_OPERANDS,)
        case "q8_0":
            return (INT8_OPERANDS,)
        case "q4_k" | "q6_k":
            return (Contract(int8_block=256),)
    return (F32,)


def _list_cuda_contracts(traits: GgmlTraits, dtype: DType) -> Contracts:
    """From `ggml_cuda_mul_mat`: the vector kernels, the matrix kernels and cuBLAS."""
    match dtype:
        case "f32":
            return (F32, TF32_OPERANDS) if _may_have_tf32(traits) else (F32,)
        case "f16":
            return (F16_OPERANDS, F16_SUMS)
        case "bf16":
            return (F32, BF16_OPERANDS)
    return (INT8_OPERANDS, INT8_WITH_F16_SUMS)


def _may_have_tf32(traits: GgmlTraits) -> bool:
    if traits.kind == "hip":
        return "gfx94" in traits.device_report  # of AMD's architectures, only CDNA3 has TF32
    return not traits.compute_capability or traits.compute_capability >= 8


def _list_vulkan_contracts(traits: GgmlTraits, dtype: DType) -> Contracts:
    """From `ggml_vk_mul_mat` and `ggml_vk_get_mul_mat_mat_pipeline`."""
    if dtype == "bf16":
        return (F32, BF16_OPERANDS)
    may_use_int8 = BLOCKS[dtype].value_count > 1 and traits.may_support("int dot")
    if not traits.may_support("fp16"):
        return (F32, INT8_OPERANDS) if may_use_int8 else (F32,)
    if may_use_int8:
        return (F32, F16_OPERANDS, INT8_OPERANDS, INT8_WITH_F16_SUMS)
    # Only with coopmat2 does `ggml_vk_mul_mat_q_f16` convert f32 tensors to f16 and take the f16 path.
    if dtype == "f32" and "coopmat2" not in traits.device_report:
        return (F32, F16_OPERANDS)
    return (F32, F16_OPERANDS, F16_SUMS)


def _list_metal_contracts(traits: GgmlTraits, dtype: DType) -> Contracts:
    """From `ggml_metal_op_mul_mat`: the vector kernels are f32, and the matrix kernel has 16-bit operands."""
    return (F32, BF16_OPERANDS if dtype == "bf16" else F16_OPERANDS)


def _list_default_contracts(traits: GgmlTraits, dtype: DType) -> Contracts:
    """The arithmetics that ggml's GPU backends have in common, for SYCL, OpenCL and any other backend."""
    if dtype == "bf16":
        return (F32, BF16_OPERANDS)
    if BLOCKS[dtype].value_count > 1:
        return (F32, F16_OPERANDS, INT8_OPERANDS, INT8_WITH_F16_SUMS)
    return (F32, F16_OPERANDS, F16_SUMS)


PRODUCT_RULES: dict[str, Callable[[GgmlTraits, DType], Contracts]] = {
    "cpu": _list_cpu_contracts,
    "cuda": _list_cuda_contracts,
    "hip": _list_cuda_contracts,
    "vulkan": _list_vulkan_contracts,
    "metal": _list_metal_contracts,
}
