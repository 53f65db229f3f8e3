"""OpenVINO on one device, with its default settings."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import openvino

from ttsconform.fixtures.native.onnx.nodes import read_tensor
from ttsconform.fixtures.native.onnx.payload import (
    CPU_NODES_OUTPUT,
    OPTIMIZERS_OUTPUT,
    OnnxPayload,
    decode_payload,
    encode_report,
)
from ttsconform.fixtures.ops.encoding import Array
from ttsconform.fixtures.ops.graph import Graph, Node
from ttsconform.fixtures.ops.precision import Contract, Format
from ttsconform.runners.protocol import Description, NodeCallback, Unavailable, Unsupported

UNSUPPORTED_PATTERNS = ("No conversion rule found", "Unsupported operation of type")
# These use polynomials from oneDNN, whose own tests (benchdnn) admit this error in an f32 function.
APPROXIMATED_OPS = ("Erf", "Gelu", "Softplus", "Mish")
APPROXIMATION_ERROR = 4e-6
EMPTY_REPORTS = (CPU_NODES_OUTPUT, OPTIMIZERS_OUTPUT)  # it has no fallback, and no switch for a pass


class OpenVinoProgram:
    """A compiled model for the ONNX payload of `graph`."""

    def __init__(self, core: Any, device: str, graph: Graph) -> None:
        self._payload = decode_payload(graph.native_payload)
        self._feed = self._payload.load_feed(0)
        proto = _load_with_weights(self._payload)
        self._output_indices = {value.name: index for index, value in enumerate(proto.graph.output)}
        try:
            compiled_model = core.compile_model(core.read_model(proto.SerializeToString()), device)
        except Exception as error:
            if any(pattern in str(error) for pattern in UNSUPPORTED_PATTERNS):
                raise Unsupported(str(error)) from error
            raise
        self._input_names = {name for port in compiled_model.inputs for name in port.get_names()}
        self._request = compiled_model.create_infer_request()

    def write(self, name: str, values: Array) -> None:
        """Select the feed whose index is in `values`."""
        self._feed = self._payload.load_feed(values.item())

    def run(self, entering: NodeCallback) -> None:
        """Compute the graph, with the transfers of its inputs and outputs."""
        feed = {name: value for name, value in self._feed.items() if name in self._input_names}
        self._request.infer(feed, share_inputs=False, share_outputs=True)

    def read(self, name: str) -> Array:
        """Return the output `name` in its own type."""
        if name in EMPTY_REPORTS:
            return encode_report([])
        return np.asarray(self._request.get_output_tensor(self._output_indices[name]).data)

    def close(self) -> None:
        """Release the compiled model."""
        del self._request, self._feed


class OpenVinoRunner:
    """OpenVINO on `device`. It loads native ONNX graphs only."""

    def __init__(self, device: str) -> None:
        self._core = openvino.Core()
        self._device = device
        if not any(name.startswith(device) for name in self._core.available_devices):
            raise Unavailable(f"OpenVINO has no device {device}; it has {self._core.available_devices}")
        self._precision: Format = self._core.get_property(device, "INFERENCE_PRECISION_HINT").get_type_name()

    def describe(self) -> Description:
        """Return the OpenVINO version and the device."""
        is_cpu = self._device == "CPU"
        return Description(
            engine="OpenVINO",
            version=openvino.__version__.partition("-")[0],
            device="" if is_cpu else self._core.get_property(self._device, "FULL_DEVICE_NAME"),
            kind="cpu" if is_cpu else "gpu",
            driver=self._device,
            precision=f"{self._precision} tensors, the device's default inference precision",
        )

    def contract(self, graph: Graph, node: Node) -> Contract:
        """Return the device's default inference precision, which applies to every float tensor."""
        accumulator: Format = "f16" if self._precision == "f16" else "f32"
        return Contract(
            self._precision,
            accumulator,
            self._precision,
            trig_error=APPROXIMATION_ERROR if node.op in APPROXIMATED_OPS else 0.0,
            transforms=self._device != "CPU",
        )

    def load(self, graph: Graph, weights: Mapping[str, Array]) -> OpenVinoProgram:
        """Compile the ONNX model in the payload of `graph`."""
        if graph.native_format != "onnx":
            raise Unsupported("the OpenVINO runner loads only ONNX files")
        return OpenVinoProgram(self._core, self._device, graph)


def _load_with_weights(payload: OnnxPayload) -> onnx.ModelProto:
    """Inline the external data, which OpenVINO finds only beside a model that it reads from a file."""
    proto: onnx.ModelProto = onnx.ModelProto.FromString(payload.model)
    attribute_tensors = [
        entry.t for node in proto.graph.node for entry in node.attribute if entry.HasField("t")
    ]
    for tensor in (*proto.graph.initializer, *attribute_tensors):
        if tensor.data_location == onnx.TensorProto.EXTERNAL:
            values = read_tensor(tensor, Path(payload.data_directory))
            tensor.CopyFrom(onnx.numpy_helper.from_array(values, tensor.name))
    return proto
