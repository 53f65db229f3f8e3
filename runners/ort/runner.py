"""The ONNX Runtime runner: default settings, one execution provider, and no fallback to another."""

from collections.abc import Mapping
from pathlib import Path

import onnxruntime

from ttsconform.fixtures.ops.encoding import Array
from ttsconform.fixtures.ops.graph import Graph, Node, Spec
from ttsconform.fixtures.ops.precision import Contract
from ttsconform.runners.ort.contracts import describe_precision, get_contract
from ttsconform.runners.ort.native import NativeOrtProgram
from ttsconform.runners.ort.program import OrtProgram, create_session
from ttsconform.runners.ort.providers import HOST_PROVIDERS, PROVIDER_NAMES, Provider
from ttsconform.runners.ort.script import write_script
from ttsconform.runners.protocol import Description, Program, Unavailable


class OrtRunner:
    """ONNX Runtime on the execution provider `provider_name`."""

    def __init__(self, provider_name: str, device_index: int = 0) -> None:
        self.provider = Provider(provider_name, device_index)

    def describe(self) -> Description:
        """Return the ONNX Runtime version, the provider and its device."""
        is_host = self.provider.name in HOST_PROVIDERS
        return Description(
            engine="ONNX Runtime",
            version=onnxruntime.__version__,
            device="" if is_host else self._get_device_name(),
            kind="cpu" if is_host else "gpu",
            driver=self.provider.name,
            precision=describe_precision(self.provider),
        )

    def contract(self, graph: Graph, node: Node) -> Contract:
        """Return the precision that the provider documents for `node`."""
        return get_contract(self.provider, graph, node)

    def load(self, graph: Graph, weights: Mapping[str, Array]) -> Program:
        """Create a session for `graph` with `weights`."""
        if graph.native_format:
            return NativeOrtProgram(self.provider, graph)
        return OrtProgram(self.provider, graph, weights)

    def script(self, graph: Graph, tensors: Mapping[str, Array], output_directory: Path) -> str:
        """Save `graph` as an ONNX file in `output_directory`, and return source that runs it."""
        return write_script(self.provider, graph, tensors, output_directory)

    def _get_device_name(self) -> str:
        name, index = self.provider
        devices = [entry.device for entry in onnxruntime.get_ep_devices() if entry.ep_name == name]
        metadata = devices[index].metadata if index < len(devices) else {}
        return str(metadata.get("Description", f"{name} device {index}"))


def start_provider(kind: str, advice: str, device_index: int) -> OrtRunner:
    """Return a runner for the provider `kind`, after verifying that a session really starts on it.

    A provider whose libraries or device are missing only logs a warning, and its sessions run on the CPU.
    """
    provider_name = PROVIDER_NAMES[kind]
    if provider_name not in onnxruntime.get_available_providers():
        raise Unavailable(f"this ONNX Runtime {onnxruntime.__version__} has no {provider_name}. {advice}")
    if kind in ("cuda", "tensorrt"):
        onnxruntime.preload_dlls()  # finds the CUDA and cuDNN libraries that pip installed
    runner = OrtRunner(provider_name, device_index)
    graph = Graph({"x": Spec((2, 2))}, {}, (Node("tanh", ("x",), "y"),), ("y",))
    try:
        active_providers = create_session(
            runner.provider, graph, onnxruntime.SessionOptions()
        ).get_providers()
    except Exception as error:
        raise Unavailable(f"{provider_name} did not start: {error}") from error
    if provider_name not in active_providers:
        raise Unavailable(f"{provider_name} did not start: its driver or one of its libraries is missing")
    return runner
