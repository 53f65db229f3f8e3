"""A graph as an ONNX Runtime session, with its inputs and outputs bound to the device."""

from collections.abc import Collection, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import onnxruntime

from ttsconform.fixtures.ops.encoding import Array
from ttsconform.fixtures.ops.graph import Graph
from ttsconform.runners.ort.lowering import build_onnx_model
from ttsconform.runners.ort.providers import DIRECTML_PROVIDER, Provider
from ttsconform.runners.protocol import DeviceLost, Fallback, NodeCallback, TooLarge, Unsupported

EXCEPTIONS_BY_PATTERN: dict[str, type[Exception]] = {
    "fallback to CPU EP has been explicitly disabled": Fallback,
    "NOT_IMPLEMENTED": Unsupported,
    "Failed to allocate memory": TooLarge,
    "out of memory": TooLarge,
    "launch timed out": DeviceLost,
    "887A0005": DeviceLost,  # DXGI_ERROR_DEVICE_REMOVED
    "887A0006": DeviceLost,  # DXGI_ERROR_DEVICE_HUNG
}
MAX_IN_MEMORY_WEIGHT_BYTES = 2**30  # below this size, passing the weights in files is slower
LOG_SEVERITY_ERROR = 3
WEIGHTS_DIRECTORY_KEY = "session.model_external_initializers_file_folder_path"


def create_session(provider: Provider, graph: Graph, options: Any) -> Any:
    """Create an InferenceSession for `graph` on `provider`. `options` is its SessionOptions."""
    options.log_severity_level = LOG_SEVERITY_ERROR
    return create_model_session(provider, build_onnx_model(graph).SerializeToString(), options)


def create_model_session(
    provider: Provider, model: bytes, options: Any, disabled_optimizers: Collection[str] = ()
) -> Any:
    """Create an InferenceSession for the serialized `model`, with no retry on another provider."""
    if provider.name == DIRECTML_PROVIDER:
        options.enable_mem_pattern = False  # required by DirectML's documentation
    return onnxruntime.InferenceSession(
        model,
        options,
        providers=[provider.session_entry],
        enable_fallback=0,
        disabled_optimizers=set(disabled_optimizers),
    )


class OrtProgram:
    """A session for `graph` on `provider`. Construction fails if a node would fall back to the CPU."""

    def __init__(self, provider: Provider, graph: Graph, weights: Mapping[str, Array]) -> None:
        options = onnxruntime.SessionOptions()
        if not provider.is_cpu:
            options.add_session_config_entry("session.disable_cpu_ep_fallback", "1")
        self._output_names = graph.outputs
        # The session may point into the inputs and the weights, so both live until `close`.
        self._inputs: dict[str, Array] = {}
        with ExitStack() as weight_storage, translate_errors():
            if graph.weight_bytes > MAX_IN_MEMORY_WEIGHT_BYTES:
                weight_storage.enter_context(_provide_weights_in_files(graph, weights, options))
            else:
                weight_storage.enter_context(_provide_weights_in_memory(graph, weights, options))
            self._session = create_session(provider, graph, options)
            self._binding = self._session.io_binding()
            for name in graph.outputs:
                self._binding.bind_output(name, *provider.output_device)
            self._weight_storage = weight_storage.pop_all()

    def write(self, name: str, values: Array) -> None:
        """Copy the input `name` to the device."""
        self._inputs[name] = np.array(values)
        with translate_errors():
            self._binding.bind_cpu_input(name, self._inputs[name])  # copies to the device immediately

    def run(self, entering: NodeCallback) -> None:
        """Compute the whole graph in one call, and wait for the device."""
        with translate_errors():
            self._session.run_with_iobinding(self._binding)
            self._binding.synchronize_outputs()

    def read(self, name: str) -> Array:
        """Return the output `name` in f32."""
        return np.asarray(self._binding.get_outputs()[self._output_names.index(name)].numpy())

    def close(self) -> None:
        """Release the session, and then the memory and files that it refers to."""
        del self._binding, self._session, self._inputs
        self._weight_storage.close()


@contextmanager
def _provide_weights_in_memory(graph: Graph, weights: Mapping[str, Array], options: Any) -> Iterator[None]:
    """Add the weights to the session's `options`, and keep them alive inside the context."""
    values = [onnxruntime.OrtValue.ortvalue_from_numpy(weights[name]) for name in graph.weights]
    if values:
        options.add_external_initializers(list(graph.weights), values)
    yield


@contextmanager
def _provide_weights_in_files(graph: Graph, weights: Mapping[str, Array], options: Any) -> Iterator[None]:
    """Write the weights to temporary files, which the session memory-maps.

    A session copies weights that are passed in memory, and so holds up to three copies of each.
    """
    with TemporaryDirectory() as directory:
        try:
            for index, name in enumerate(graph.weights):
                weights[name].tofile(Path(directory, str(index)))
        except OSError as error:
            raise TooLarge(
                f"its weights do not fit in the temporary directory {directory}: {error}"
            ) from None
        options.add_session_config_entry(WEIGHTS_DIRECTORY_KEY, directory)
        yield


@contextmanager
def translate_errors() -> Iterator[None]:
    """Convert ONNX Runtime's exceptions to those of the runner protocol, by their message."""
    try:
        yield
    except Exception as error:
        for pattern, exception_type in EXCEPTIONS_BY_PATTERN.items():
            if pattern in str(error):
                raise exception_type(str(error)) from error
        raise
