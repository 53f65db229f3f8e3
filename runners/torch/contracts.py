"""The precision that PyTorch's current settings allow for each node."""

from typing import Any, Literal, cast

import torch

from ttsconform.fixtures.ops.graph import Graph, Node
from ttsconform.fixtures.ops.precision import Contract, Format
from ttsconform.runners.torch.lowering import get_tensor_type


def describe_precision(device: torch.device) -> str:
    """Summarize the contracts on `device` in one sentence."""
    matmul_format = _get_f32_operand_format(device, "matmul")
    convolution_format = _get_f32_operand_format(device, "conv")
    return (
        f"{matmul_format} matmul and {convolution_format} convolution operands; "
        "16-bit weights run in 16-bit tensors"
    )


def get_contract(device: torch.device, graph: Graph, node: Node, mode: str) -> Contract:
    """Return the contract of `node` on `device` in `mode`."""
    schema = node.schema
    # cuDNN, MIOpen and MPS may choose a Winograd or FFT algorithm.
    may_transform = schema.is_convolution and device.type != "cpu"
    tensor_type = get_tensor_type(graph, node, mode)
    if tensor_type != "f32":
        has_narrow_sums = device.type == "cuda" and schema.is_linear and _allows_narrow_sums(tensor_type)
        accumulator = tensor_type if has_narrow_sums else "f32"
        return Contract(tensor_type, accumulator, tensor_type, transforms=may_transform)
    if schema.uses_matrix_unit:
        operand = _get_f32_operand_format(device, "conv" if schema.is_convolution else "matmul")
        return Contract(operand, transforms=may_transform)
    return Contract()


def _allows_narrow_sums(tensor_type: Format) -> bool:
    settings = torch.backends.cuda.matmul
    if tensor_type == "f16":
        return bool(settings.allow_fp16_reduced_precision_reduction)
    return bool(settings.allow_bf16_reduced_precision_reduction)


def _get_f32_operand_format(device: torch.device, operation: Literal["matmul", "conv"]) -> Format:
    """Return the format to which `operation` may round f32 operands."""
    if device.type == "cpu":
        setting = getattr(torch.backends.mkldnn, operation).fp32_precision
    elif device.type == "cuda" and _has_tf32(device):
        cudnn: Any = torch.backends.cudnn  # its type stubs lack `conv`
        settings = torch.backends.cuda.matmul if operation == "matmul" else cudnn.conv
        setting = settings.fp32_precision
    else:
        return "f32"
    return cast(Format, setting) if setting in ("tf32", "bf16") else "f32"


def _has_tf32(device: torch.device) -> bool:
    properties = torch.cuda.get_device_properties(device)
    if torch.version.hip:
        return bool(properties.gcnArchName.startswith(("gfx94", "gfx95")))
    return bool(properties.major >= 8)
