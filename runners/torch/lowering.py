"""Each op as the PyTorch calls that model code makes for it."""

from collections.abc import Callable
from typing import cast

import torch

from ttsconform.fixtures.ops.graph import Graph, Node
from ttsconform.fixtures.ops.precision import Format
from ttsconform.fixtures.ops.schemas import get_row_range
from ttsconform.fixtures.torch_ops import TORCH_OPS
from ttsconform.runners.lowering_table import get_lowering

type LoweringResult = torch.Tensor | tuple[torch.Tensor, ...]
type Lowering = Callable[..., LoweringResult]

HALF_DTYPES = {"f16": torch.float16, "bf16": torch.bfloat16}


def _slice_as_view(x: torch.Tensor, **attrs: int) -> torch.Tensor:
    rows = get_row_range(attrs, len(x))
    return x.narrow(0, rows.start, len(rows))


# The reference models make the same calls, so a new op gets its line in fixtures/torch_ops.py.
LOWERINGS: dict[str, Lowering] = dict(TORCH_OPS)
# The `views` mode replaces these ops, which otherwise copy their result.
VIEW_LOWERINGS: dict[str, Lowering] = {
    "transpose": lambda x: x.mT,
    "slice": _slice_as_view,
}


def get_tensor_type(graph: Graph, node: Node, mode: str) -> Format:
    """Return the type of the tensors that `node` computes on in `mode`."""
    if mode == "f16-cache" and node.schema.indexes_cache:
        return "f16"
    return cast(Format, graph.get_weight_type(node))


def lower_node(graph: Graph, node: Node, mode: str) -> Lowering:
    """Return the function that computes `node` from its inputs and attributes, or raise Unsupported."""
    lowerings = LOWERINGS | VIEW_LOWERINGS if mode == "views" else LOWERINGS
    lowering = get_lowering(lowerings, node, "PyTorch")
    tensor_type = get_tensor_type(graph, node, mode)
    if tensor_type in HALF_DTYPES:
        return _wrap_in_casts(lowering, HALF_DTYPES[tensor_type])
    return lowering


def _wrap_in_casts(lowering: Lowering, dtype: torch.dtype) -> Lowering:
    """Run `lowering` on tensors of `dtype`, as in a model after `.half()`, and return f32 results."""

    def run_with_casts(*inputs: torch.Tensor, **attrs: float) -> LoweringResult:
        result = lowering(*(x.to(dtype) if x.is_floating_point() else x for x in inputs), **attrs)
        if isinstance(result, tuple):
            return tuple(output.float() for output in result)
        return result.float()

    return run_with_casts
