"""The arithmetics that ggml's source allows for a recorded node."""

from msgspec.structs import replace

from ttsconform.fixtures.native.ggml.graph import GgmlGraph
from ttsconform.fixtures.native.ggml.tensor import get_block_layout
from ttsconform.fixtures.ops.graph import DType, Graph, Node, Spec
from ttsconform.fixtures.ops.precision import Contract, Format
from ttsconform.runners.ggml.contracts import (
    DEFAULT_TRIG_ERROR,
    F16_OPERANDS,
    F16_SUMS,
    F32,
    TRIG_ERRORS,
    GgmlTraits,
    list_contracts,
)

FLOAT_TYPES: dict[str, DType] = {"f32": "f32", "f16": "f16", "bf16": "bf16"}
NARROW_FORMATS: dict[str, Format] = {"f16": "f16", "bf16": "bf16"}
TYPES_WITHOUT_OFFSET = (*FLOAT_TYPES, "q8_0", "q6_k")
OFFSET_BLOCK_SIZE = 32
TABLE_OPS = ("GELU", "GELU_QUICK", "GEGLU", "GEGLU_QUICK")  # the CPU backend reads them from f16 tables


def get_native_contract(traits: GgmlTraits, graph: GgmlGraph, index: int) -> Contract:
    """Return the loosest arithmetic that the backend with `traits` may use for the node `index`."""
    output_format = NARROW_FORMATS.get(graph.tensors[index].type, "f32")
    return replace(_select_arithmetic(traits, graph, index), output=output_format)


def _select_arithmetic(traits: GgmlTraits, graph: GgmlGraph, index: int) -> Contract:
    node = graph.tensors[index]
    match node.op:
        case "MUL_MAT":
            return _select_product_arithmetic(traits, graph.tensors[node.sources[0]].type)
        case "CONV_TRANSPOSE_1D" if graph.tensors[node.sources[0]].type == "f16":
            return _select_product_arithmetic(traits, "f16")
        case "FLASH_ATTN_EXT":
            return F16_SUMS if traits.may_support("fp16") else F16_OPERANDS
        case "SIN" | "COS" | "ROPE":
            return Contract(trig_error=TRIG_ERRORS.get(traits.kind, DEFAULT_TRIG_ERROR))
        case "TANH" | "GELU" | "GEGLU" if traits.kind == "cuda":
            return Contract(operand="tf32", accumulator="tf32")  # tanh.approx
        case op if op in TABLE_OPS and traits.kind == "cpu":
            return F16_OPERANDS
        case "GET_ROWS" if traits.kind != "cpu" and graph.tensors[node.sources[0]].type not in FLOAT_TYPES:
            return F16_OPERANDS  # a GPU may dequantize through f16
    return F32


def _select_product_arithmetic(traits: GgmlTraits, type_name: str) -> Contract:
    # A quantized type shares its kernels' arithmetic with the other types of its block size.
    quantized_type: DType = "q4_k" if get_block_layout(type_name)[0] == 256 else "q8_0"
    weight = Spec((1, 256), FLOAT_TYPES.get(type_name, quantized_type))
    linear = Node("linear", ("x", "weight"), "y")
    graph = Graph({"x": Spec(weight.shape)}, {"weight": weight}, (linear,), ("y",))
    contract = list_contracts(traits, graph, linear)[-1]
    return replace(contract, offset_block=0 if type_name in TYPES_WITHOUT_OFFSET else OFFSET_BLOCK_SIZE)
