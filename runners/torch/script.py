"""A graph as a stand-alone PyTorch script, traced from the calls that the program makes."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch

from ttsconform.fixtures.ops.encoding import Array
from ttsconform.runners.torch.program import TorchProgram

SCRIPT_TEMPLATE = """\
import torch
from torch import device

tensors = np.load(HERE / "tensors.npz")
arguments = [torch.tensor(tensors[name]).to({device!r}, dtype) for name, dtype in [{leaves}]]
outputs = {{}}


{forward}


def run():
    outputs.update(zip({outputs}, forward(None, *arguments))){synchronize}


def read(name):
    return outputs[name].float().cpu().numpy()
"""


def write_script(program: TorchProgram, tensors: Mapping[str, Array], output_directory: Path) -> str:
    """Save `tensors` in `output_directory`, and return source that computes the graph of `program`.

    The program's inputs and weights must already be written. It cannot be run afterwards.
    """
    leaves = dict(program.tensors)
    forward_source = _trace_forward(program, leaves)
    # An .npz file cannot hold bf16. f32 represents it exactly, and the script converts it back.
    arrays: dict[str, Any] = {
        name: array.astype(np.float32) if array.dtype.kind == "V" else array
        for name, array in tensors.items()
    }
    np.savez(output_directory / "tensors.npz", **arrays)
    return SCRIPT_TEMPLATE.format(
        device=str(program.device),
        leaves=", ".join(f"({name!r}, {tensor.dtype})" for name, tensor in leaves.items()),
        forward=forward_source,
        outputs=program.graph.outputs,
        synchronize="" if program.device.type == "cpu" else "\n    torch.accelerator.synchronize()",
    )


def _trace_forward(program: TorchProgram, leaves: Mapping[str, torch.Tensor]) -> str:
    """Return the source of `forward(self, *leaves)`."""
    from torch.fx.experimental.proxy_tensor import make_fx  # slow to import, and unused by ordinary runs

    def forward(*values: torch.Tensor) -> list[torch.Tensor]:
        program.tensors.update(zip(leaves, values, strict=True))
        program.run(lambda node_index: None)
        return [program.tensors[name] for name in program.graph.outputs]

    # Fake tensors launch no kernel, so a graph that crashes can still be traced.
    traced = make_fx(forward, tracing_mode="fake", pre_dispatch=True)(*leaves.values())
    for fx_node in list(traced.graph.nodes):
        if "set_grad_enabled" in str(fx_node.target):
            traced.graph.erase_node(fx_node)
    traced.recompile()
    return str(traced.code).strip()
