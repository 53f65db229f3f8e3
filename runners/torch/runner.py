"""The PyTorch runner: eager execution with default settings, unless a mode is selected."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Self

import torch

from ttsconform.fixtures.ops.encoding import Array
from ttsconform.fixtures.ops.graph import Graph, Node
from ttsconform.fixtures.ops.precision import Contract
from ttsconform.runners.protocol import Description, Fallback, Unavailable
from ttsconform.runners.torch.contracts import describe_precision, get_contract
from ttsconform.runners.torch.program import GraphReplayProgram, TorchProgram
from ttsconform.runners.torch.script import write_script

PLATFORM_NAMES = {"cuda": "CUDA", "rocm": "ROCm"}


def open_device(kind: str, index: int) -> torch.device:
    """Select device `index` of `kind` (cpu, cuda, rocm or mps), or raise Unavailable."""
    if kind == "cpu":
        return torch.device("cpu")
    if kind == "mps":
        if not torch.backends.mps.is_available():
            raise Unavailable(f"PyTorch {torch.__version__} finds no Metal device")
        return torch.device("mps")
    platform_name = PLATFORM_NAMES[kind]
    if _get_build_kind() != kind:
        advice = "install one from https://pytorch.org/get-started/locally/"
        raise Unavailable(f"PyTorch {torch.__version__} is not a {platform_name} build: {advice}")
    if index >= torch.cuda.device_count():
        raise Unavailable(
            f"PyTorch finds no {platform_name} device {index}: check that the driver is installed"
        )
    torch.cuda.set_device(index)
    return torch.device("cuda", index)


def _get_build_kind() -> str:
    """A ROCm build also names its devices "cuda", so only the build's metadata identifies the vendor."""
    if torch.version.hip:
        return "rocm"
    return "cuda" if torch.version.cuda else "cpu"


class TorchRunner:
    """PyTorch on `device`. `mode` is empty, or one of the backend's `modes`."""

    def __init__(self, device: torch.device, mode: str = "") -> None:
        self.device = device
        self.mode = mode

    def describe(self) -> Description:
        """Return the PyTorch version, the device and the precision settings."""
        device_name = ""
        driver = ""
        if self.device.type == "cuda":
            device_name = torch.cuda.get_device_name(self.device)
            driver = f"ROCm {torch.version.hip}" if torch.version.hip else f"CUDA {torch.version.cuda}"
        elif self.device.type == "mps":
            device_name = "Apple GPU"
            driver = "Metal"
        return Description(
            engine="PyTorch",
            version=str(torch.__version__),
            device=device_name,
            kind="cpu" if self.device.type == "cpu" else "gpu",
            driver=driver,
            precision=describe_precision(self.device),
        )

    def contract(self, graph: Graph, node: Node) -> Contract:
        """Return the precision that PyTorch's current settings allow for `node`."""
        return get_contract(self.device, graph, node, self.mode)

    def load(self, graph: Graph, weights: Mapping[str, Array]) -> TorchProgram:
        """Lower `graph`, and copy `weights` to the device."""
        if self.device.type == "mps" and os.environ.get("PYTORCH_ENABLE_MPS_FALLBACK", "0") != "0":
            raise Fallback("PYTORCH_ENABLE_MPS_FALLBACK lets any op run on the CPU: unset it")
        program_type = GraphReplayProgram if self.mode == "graph-replay" else TorchProgram
        program = program_type(graph, self.device, self.mode)
        for name in weights:
            program.write(name, weights[name])
        return program

    def in_mode(self, mode: str) -> Self:
        """Return a runner on the same device that executes graphs in `mode`."""
        return type(self)(self.device, mode)

    def device_bytes(self) -> int:
        """Return the device memory that PyTorch's allocator holds, or 0 on the CPU."""
        if self.device.type == "mps":
            return torch.mps.driver_allocated_memory()
        if self.device.type == "cuda":
            return torch.cuda.memory_reserved(self.device)
        return 0

    def script(self, graph: Graph, tensors: Mapping[str, Array], output_directory: Path) -> str:
        """Save `tensors` in `output_directory`, and return PyTorch source that computes `graph`."""
        program = self.load(graph, {name: tensors[name] for name in graph.weights})
        for name in graph.inputs:
            program.write(name, tensors[name])
        return write_script(program, tensors, output_directory)
