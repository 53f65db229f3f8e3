"""A graph on a PyTorch device, executed node by node."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import override

import numpy as np
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from ttsconform.fixtures.ops.encoding import Array
from ttsconform.fixtures.ops.graph import Graph
from ttsconform.runners.protocol import NO_NODE_INDEX, DeviceLost, NodeCallback, TooLarge, Unsupported
from ttsconform.runners.torch.lowering import lower_node

OUT_OF_MEMORY_PATTERNS = ("out of memory", "can't allocate memory")
DEVICE_LOST_PATTERNS = ("launch timed out", "unspecified launch failure", "GPU Hang", "GPU Timeout")


class TorchProgram:
    """Eager execution of a graph. `tensors` holds the live tensors by name."""

    def __init__(self, graph: Graph, device: torch.device, mode: str = "") -> None:
        self.graph = graph
        self.device = device
        self.mode = mode
        self.tensors: dict[str, torch.Tensor] = {}
        self._node_functions = [lower_node(graph, node, mode) for node in graph.nodes]
        self._last_uses = _list_last_uses(graph)

    def write(self, name: str, values: Array) -> None:
        """Copy the input or weight `name` to the device."""
        with _translate_errors():
            if self.graph.specs[name].dtype == "bf16":  # PyTorch cannot convert a NumPy bf16 array
                bits = torch.tensor(values.view(np.int16), device=self.device)
                self.tensors[name] = bits.view(torch.bfloat16)
            else:
                self.tensors[name] = torch.tensor(values, device=self.device)

    def run(self, entering: NodeCallback) -> None:
        """Compute the graph, and wait for the device."""
        attention_context = sdpa_kernel(SDPBackend.MATH) if self.mode == "plain-attention" else nullcontext()
        with _translate_errors(), torch.no_grad(), attention_context:
            self._launch_nodes(entering)
            if self.device.type != "cpu":
                entering(NO_NODE_INDEX)  # execution is asynchronous, so an error here may come from any node
                torch.accelerator.synchronize()

    def read(self, name: str) -> Array:
        """Return the output `name` in f32."""
        return self.tensors[name].float().cpu().numpy()

    def close(self) -> None:
        """Release all tensors."""
        self.tensors.clear()

    def _launch_nodes(self, entering: NodeCallback) -> None:
        tensors = self.tensors
        for index, node in enumerate(self.graph.nodes):
            entering(index)
            result = self._node_functions[index](*[tensors[name] for name in node.inputs], **node.attrs)
            if isinstance(result, tuple):
                tensors.update(zip(node.outputs, result, strict=True))
            else:
                tensors[node.output] = result
            for name in self._last_uses[index]:
                del tensors[name]


class GraphReplayProgram(TorchProgram):
    """A CUDA or HIP graph that is captured in the first run. Its inputs then keep their addresses."""

    _captured_graph: torch.cuda.CUDAGraph | None = None

    @override
    def write(self, name: str, values: Array) -> None:
        """Copy the input or weight `name` to the device: in place, once the graph is captured."""
        if self._captured_graph is None:
            super().write(name, values)
        else:
            self.tensors[name].copy_(torch.tensor(values))

    @override
    def _launch_nodes(self, entering: NodeCallback) -> None:
        if self._captured_graph is None:
            # Libraries allocate and autotune in their first call, which is not allowed during a capture.
            super()._launch_nodes(entering)
            self._captured_graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(self._captured_graph):
                super()._launch_nodes(entering)
        self._captured_graph.replay()


def _list_last_uses(graph: Graph) -> list[set[str]]:
    """Return, for each node, the intermediate tensors that no later node reads."""
    last_reader_indices = {name: index for index, node in enumerate(graph.nodes) for name in node.inputs}
    persistent_names = {*graph.leaves, *graph.outputs}
    return [
        {name for name in node.inputs if last_reader_indices[name] == index} - persistent_names
        for index, node in enumerate(graph.nodes)
    ]


@contextmanager
def _translate_errors() -> Iterator[None]:
    """Convert PyTorch's exceptions to those of the runner protocol."""
    try:
        yield
    except NotImplementedError as error:
        raise Unsupported(str(error)) from error
    except RuntimeError as error:
        message = str(error)
        if any(pattern in message for pattern in OUT_OF_MEMORY_PATTERNS):
            raise TooLarge(message) from error
        if any(pattern in message for pattern in DEVICE_LOST_PATTERNS):
            raise DeviceLost(message) from error
        raise
