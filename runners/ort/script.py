"""A graph as an ONNX file and a stand-alone ONNX Runtime script."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from ttsconform.fixtures.ops.encoding import Array
from ttsconform.fixtures.ops.graph import Graph
from ttsconform.runners.ort.lowering import build_onnx_model
from ttsconform.runners.ort.providers import CUDA_PROVIDER, Provider

SCRIPT_TEMPLATE = """\
import onnxruntime
{preload}
session = onnxruntime.InferenceSession(HERE / "model.onnx", providers=[{provider}], enable_fallback=0)
binding = session.io_binding()
inputs = dict(np.load(HERE / "tensors.npz"))
for name, values in inputs.items():
    binding.bind_cpu_input(name, values)
for name in {outputs}:
    binding.bind_output(name)


def run():
    session.run_with_iobinding(binding)
    binding.synchronize_outputs()


def read(name):
    return binding.copy_outputs_to_cpu()[{outputs}.index(name)]
"""


def write_script(
    provider: Provider, graph: Graph, tensors: Mapping[str, Array], output_directory: Path
) -> str:
    """Save the model and its inputs in `output_directory`, and return source that runs it on `provider`."""
    model = build_onnx_model(graph)
    for initializer in model.graph.initializer:
        if initializer.name in graph.weights:
            initializer.CopyFrom(onnx.numpy_helper.from_array(tensors[initializer.name], initializer.name))
    is_large = graph.weight_bytes > onnx.checker.MAXIMUM_PROTOBUF // 2
    onnx.save(model, output_directory / "model.onnx", save_as_external_data=is_large, location="weights.bin")
    inputs: dict[str, Any] = {name: tensors[name] for name in graph.inputs}
    np.savez(output_directory / "tensors.npz", **inputs)
    return SCRIPT_TEMPLATE.format(
        preload="\nonnxruntime.preload_dlls()" if provider.name == CUDA_PROVIDER else "",
        provider=provider.session_entry,
        outputs=graph.outputs,
    )
