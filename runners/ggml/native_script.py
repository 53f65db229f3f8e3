"""A recorded graph as a stand-alone script that builds the same `ggml_tensor` structs."""

import inspect
from pathlib import Path
from typing import Any

import numpy as np

from ttsconform.fixtures.native.ggml.graph import GgmlGraph, format_node_name
from ttsconform.fixtures.native.ggml.tensor import NO_TENSOR, NUMPY_TYPES, Tensor, get_type_number
from ttsconform.runners.ggml.devices import GgmlBuild, GgmlDevice
from ttsconform.runners.ggml.native_tensors import CALLBACK_OPS, TensorFields
from ttsconform.runners.ggml.script import format_script
from ttsconform.runners.protocol import Unsupported

CONSTRUCTOR_SOURCE = f"""\
import ctypes
import itertools
from ctypes import c_int32, c_uint8


{inspect.getsource(TensorFields)}

def create_tensor(context, type_number, ne, nb, op, op_params, sources, view_src, view_offs):
    tensor = call("ggml_new_tensor_4d", context, type_number, *map(c_int64, ne))
    names = (ctypes.string_at(call("ggml_op_name", number)) for number in itertools.count())
    fields = TensorFields.from_address(tensor.value)
    fields.op = next(number for number, name in enumerate(names) if name == op.encode())
    fields.nb[:] = nb
    fields.op_params[: len(op_params)] = op_params
    fields.src[: len(sources)] = [tensor if source == "self" else source for source in sources]
    fields.view_src = view_src
    fields.view_offs = view_offs
    return tensor

"""
EPILOGUE_TEMPLATE = """

compute_graph = run
read_bytes = read


def run():
    for name in {modified_names}:  # the graph overwrites these inputs
        data = np.load(HERE / "tensors.npz")[name]
        call("ggml_backend_tensor_set", globals()[name], data.ctypes, c_size_t(0), c_size_t(data.nbytes))
    compute_graph()


def read(name):
    shape, dtype, strides = {layouts}[name]
    values = np.ndarray(shape, dtype, read_bytes(name), strides=strides)
    return (values.astype("u4") << 16).view("f4") if dtype == "u2" else values  # u2 holds bf16
"""


def write_native_script(build: GgmlBuild, device: GgmlDevice, graph: GgmlGraph, directory: Path) -> str:
    """Save the leaves of `graph` in `directory`, and return source that defines `run` and `read`."""
    leaves: dict[str, Any] = {}
    lines = [CONSTRUCTOR_SOURCE]
    for index, tensor in enumerate(graph.tensors):
        lines.append(_format_creation(index, tensor))
        if tensor.is_leaf:
            leaves[f"t{index}"] = graph.load_leaf(index)
        else:
            lines.append(f'call("ggml_build_forward_expand", graph, t{index})')
    np.savez_compressed(directory / "tensors.npz", **leaves)
    output_entries = []
    layouts = {}
    for index in graph.outputs:
        tensor = graph.tensors[index]
        if tensor.type not in (*NUMPY_TYPES, "bf16"):
            raise Unsupported(f"a script cannot decode an output of type {tensor.type}")
        lines.append(f'call("ggml_set_output", t{graph.get_root(index)})')
        name = format_node_name(index)
        output_entries.append(f"{name!r}: (t{index}, {tensor.nbytes}, np.uint8)")
        layouts[name] = (tensor.array_shape, NUMPY_TYPES.get(tensor.type, "u2"), tensor.strides[::-1])
    modified_names = [f"t{index}" for index in graph.list_modified_inputs()]
    source = format_script(build, device, len(graph.tensors), lines, output_entries)
    return source + EPILOGUE_TEMPLATE.format(modified_names=modified_names, layouts=layouts)


def _format_creation(index: int, tensor: Tensor) -> str:
    if tensor.base_op in CALLBACK_OPS:
        raise Unsupported(f"{tensor.base_op} calls a function of the recorded program")
    variables = {NO_TENSOR: "None", index: '"self"'}
    *sources, view_source = (
        variables.get(each, f"t{each}") for each in (*tensor.sources, tensor.view_source)
    )
    context = "leaves" if tensor.is_leaf else "ctx"
    parameters = tensor.parameters.rstrip(b"\0")
    return (
        f"t{index} = create_tensor({context}, {int(get_type_number(tensor.type))}, {tensor.shape}, "
        f"{tensor.strides}, {tensor.base_op!r}, {parameters!r}, [{', '.join(sources)}], "
        f"{view_source}, {tensor.view_offset})  # {tensor.op}"
    )
