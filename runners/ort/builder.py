"""A builder of ONNX nodes and constants. It refers to tensors by name."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from onnx import NodeProto, TensorProto, helper, numpy_helper

from ttsconform.fixtures.ops.encoding import Array
from ttsconform.fixtures.ops.graph import Graph, Node
from ttsconform.fixtures.ops.schemas import Shape

# A tensor's name, or a value that becomes a constant.
type Operand = str | float | Array


class OnnxBuilder:
    """Collects the ONNX nodes and initializers of `graph`, one of its nodes at a time."""

    def __init__(self, graph: Graph) -> None:
        self.nodes: list[NodeProto] = []
        self.initializers: list[TensorProto] = []
        self.input_shapes: list[Shape] = []  # of the node that is being lowered
        self.output_shape: Shape = ()  # of that node's first output
        self._graph = graph
        self._first_node_index = 0  # of the ONNX nodes for that node

    def begin_node(self, node: Node) -> None:
        """Start lowering `node`."""
        self.input_shapes = [self._graph.specs[name].shape for name in node.inputs]
        self.output_shape = self._graph.specs[node.output].shape
        self._first_node_index = len(self.nodes)

    def end_node(self, results: Mapping[str, str]) -> None:
        """Rename the emitted tensors in `results` to their keys, which are the node's output names."""
        new_names = {emitted_name: output_name for output_name, emitted_name in results.items()}
        for onnx_node in self.nodes[self._first_node_index :]:
            onnx_node.input[:] = [new_names.get(name, name) for name in onnx_node.input]
            onnx_node.output[:] = [new_names.get(name, name) for name in onnx_node.output]

    def emit(self, op_type: str, *operands: Operand, **attributes: Any) -> str:
        """Append an ONNX node, and return the name of its output."""
        input_names = [item if isinstance(item, str) else self._add_constant(item) for item in operands]
        output_name = f"#{len(self.nodes)}"
        self.nodes.append(helper.make_node(op_type, input_names, [output_name], **attributes))
        return output_name

    def reshape(self, x: str, *shape: int) -> str:
        """Reshape `x` to `shape`, in which one size may be -1."""
        return self.emit("Reshape", x, create_int64_array(*shape))

    def reshape_to_output(self, x: str) -> str:
        """Reshape `x` to the output shape of the node that is being lowered."""
        return self.reshape(x, *self.output_shape)

    def slice_axis(self, x: str, start: int, stop: int, *, axis: int) -> str:
        """Select the indices from `start` up to `stop` along `axis`."""
        return self.emit(
            "Slice", x, create_int64_array(start), create_int64_array(stop), create_int64_array(axis)
        )

    def cast_to_column(self, x: str, data_type: int) -> str:
        """Convert the vector `x` to the ONNX `data_type`, with shape [n, 1]."""
        return self.reshape(self.emit("Cast", x, to=data_type), -1, 1)

    def _add_constant(self, value: float | Array) -> str:
        array = value if isinstance(value, np.ndarray) else np.array(value, np.float32)
        name = f"#constant{len(self.initializers)}"
        self.initializers.append(numpy_helper.from_array(array, name))
        return name


def create_int64_array(*values: int) -> Array:
    """Return `values` as an int64 vector, which ONNX requires for shapes, axes and indices."""
    return np.array(values, np.int64)
