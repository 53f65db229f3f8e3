"""The precision that each execution provider documents, with its default settings."""

from ttsconform.fixtures.native.onnx.work import CONVOLUTION_OPS, MATRIX_UNIT_OPS
from ttsconform.fixtures.ops.graph import Graph, Node
from ttsconform.fixtures.ops.precision import Contract, Format
from ttsconform.runners.ort.providers import DIRECTML_PROVIDER, PROVIDER_NAMES, TF32_PROVIDERS, Provider

DIRECT3D_TRIG_ERROR = 0.0008


def describe_precision(provider: Provider) -> str:
    """Summarize the contracts of `provider` in one sentence."""
    operand = _get_f32_operand_format(provider)
    return f"{operand} matmul and convolution operands; f16 weights run in f16 tensors"


def get_contract(provider: Provider, graph: Graph, node: Node) -> Contract:
    """Return the contract of `node` on `provider`."""
    if node.native:
        return _get_native_contract(provider, node.op)
    schema = node.schema
    is_directml = provider.name == DIRECTML_PROVIDER
    may_transform = schema.is_convolution and not provider.is_cpu
    if graph.get_weight_type(node) == "f16":
        # DirectML may compute in the tensors' own type. The other providers document f32 accumulation.
        return Contract("f16", "f16" if is_directml else "f32", "f16", transforms=may_transform)
    if schema.uses_trigonometry and is_directml:
        return Contract(trig_error=DIRECT3D_TRIG_ERROR)
    if schema.uses_matrix_unit:
        return Contract(_get_f32_operand_format(provider), transforms=may_transform)
    return Contract()


def _get_native_contract(provider: Provider, op: str) -> Contract:
    """Return the contract of an ONNX op on f32 tensors. The suite widens it for a node with f16 tensors."""
    if op in MATRIX_UNIT_OPS:
        may_transform = op in CONVOLUTION_OPS and not provider.is_cpu
        return Contract(_get_f32_operand_format(provider), transforms=may_transform)
    if op in ("Sin", "Cos") and provider.name in (DIRECTML_PROVIDER, PROVIDER_NAMES["webgpu"]):
        return Contract(trig_error=DIRECT3D_TRIG_ERROR)  # WGSL's limit, 2**-11, is smaller
    return Contract()


def _get_f32_operand_format(provider: Provider) -> Format:
    return "tf32" if provider.name in TF32_PROVIDERS else "f32"
