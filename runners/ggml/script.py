"""A graph as a stand-alone script with exactly the ggml calls that the runner makes."""

import os
import re
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from ctypes import c_int, c_void_p
from pathlib import Path
from typing import Any, cast

import numpy as np

from ttsconform.fixtures.ops.encoding import Array
from ttsconform.fixtures.ops.graph import Graph
from ttsconform.runners.ggml.api import USAGE_WEIGHTS, GgmlApi
from ttsconform.runners.ggml.builder import HOST_TYPES, GgmlBuilder, list_root_pointers
from ttsconform.runners.ggml.devices import GgmlBuild, GgmlDevice, get_thread_count
from ttsconform.runners.ggml.lowering import lower_graph

# These manage contexts or query properties, and add nothing to the graph.
UNRECORDED_FUNCTIONS = ("init", "free", "tensor_overhead", "backend_supports_op", "op_desc", "nbytes")
# By ctypes type code. The class name is not portable: c_int64 is `c_long` on some systems only.
C_TYPE_NAMES = {"f": "c_float", "?": "c_bool", "l": "c_int64", "q": "c_int64"}
SCRIPT_TEMPLATE = """\
import atexit
import os
from ctypes import CDLL, Structure, c_bool, c_float, c_int64, c_size_t, c_void_p

os.environ.setdefault("GGML_NO_BACKTRACE", "1"){environment}
names = {library_names}
paths = [next(Path(directory).absolute().rglob(name), None) for directory in sys.argv[1:] for name in names]
if len(paths) != 2 or None in paths:
    print(f"usage: python repro.py DIRECTORY, a ggml build that contains {{names}}")
    sys.exit(2)
base_library, backend_library = (CDLL(str(path)) for path in paths)


class InitParams(Structure):
    _fields_ = (("mem_size", c_size_t), ("mem_buffer", c_void_p), ("no_alloc", c_bool))


def call(name, *arguments, library=base_library):
    function = getattr(library, name)
    function.restype = c_void_p
    return c_void_p(function(*arguments))


device = call("ggml_backend_reg_dev_get", call({entry_point!r}, library=backend_library), c_size_t({index}))
backend = call("ggml_backend_dev_init", device, None){thread_setup}
atexit.register(call, "ggml_backend_free", backend)
leaves, ctx = (call("ggml_init", InitParams({context_bytes}, None, True)) for _ in range(2))
graph = call("ggml_new_graph_custom", ctx, c_size_t({graph_capacity}), False)

{calls}

buffer = call("ggml_backend_alloc_ctx_tensors", leaves, backend)
atexit.register(call, "ggml_backend_buffer_free", buffer)  # Metal aborts at exit if a buffer is allocated
call("ggml_backend_buffer_set_usage", buffer, {usage})
allocator = call("ggml_gallocr_new", call("ggml_backend_get_default_buffer_type", backend))
atexit.register(call, "ggml_gallocr_free", allocator)
call("ggml_gallocr_alloc_graph", allocator, graph)
for name, data in np.load(HERE / "tensors.npz").items():
    call("ggml_backend_tensor_set", globals()[name], data.ctypes, c_size_t(0), c_size_t(data.nbytes))


def run():
    if status := base_library.ggml_backend_graph_compute(backend, graph):
        raise RuntimeError(f"ggml returned the status {{status}}")


def read(name):
    tensor, shape, dtype = {{{outputs}}}[name]
    values = np.empty(shape, dtype)
    call("ggml_backend_tensor_get", tensor, values.ctypes, c_size_t(0), c_size_t(values.nbytes))
    return values
"""


class CallRecorder:
    """A proxy for `api` that records each call that builds the graph as a line of Python."""

    def __init__(self, api: GgmlApi) -> None:
        self._api = api
        self.has_pad_ext = api.has_pad_ext
        self.lines: list[str] = []
        self.variable_names: dict[int, str] = {}  # by tensor pointer

    def __getattr__(self, name: str) -> Callable[..., Any]:
        function: Any = getattr(self._api, name)
        if name in UNRECORDED_FUNCTIONS:
            return cast(Callable[..., Any], function)
        context_name = "leaves" if name == "new_tensor_4d" else "ctx"

        def record_call(*arguments: Any) -> Any:
            result = function(*arguments)
            formatted_arguments = [
                self._format_argument(c_type, value, context_name)
                for c_type, value in zip(function.argtypes, arguments, strict=True)
            ]
            line = f'call("{function.__name__}", {", ".join(formatted_arguments)})'
            if result:
                variable_name = self.variable_names.setdefault(result, f"t{len(self.variable_names)}")
                line = f"{variable_name} = {line}"
            self.lines.append(line)
            return result

        return record_call

    def _format_argument(self, c_type: Any, value: Any, context_name: str) -> str:
        if c_type is c_void_p:
            # A pointer that is not a recorded tensor is the context.
            return self.variable_names.get(value, context_name) if value else "None"
        if c_type is c_int:
            return str(value)
        return f"{C_TYPE_NAMES.get(c_type._type_, 'c_size_t')}({value!r})"


def write_script(
    build: GgmlBuild, device: GgmlDevice, graph: Graph, tensors: Mapping[str, Array], output_directory: Path
) -> str:
    """Save the leaves in `output_directory`, and return source that computes `graph` on `device`."""
    recorder = CallRecorder(build.api)
    with ExitStack() as cleanup:
        builder = GgmlBuilder(cast(GgmlApi, recorder), device, cleanup)
        results = lower_graph(builder, graph)
    variable_names = recorder.variable_names
    _save_leaves(builder, variable_names, tensors, output_directory)

    outputs = {name: results[name] for name in graph.outputs}
    lines = list(recorder.lines)
    for pointer in list_root_pointers(outputs.values()):
        lines.append(f'call("ggml_set_output", {variable_names[pointer]})')
    for pointer in list_root_pointers(results.values()):
        lines.append(f'call("ggml_build_forward_expand", graph, {variable_names[pointer]})')
    output_entries = [
        f"{name!r}: ({variable_names[tensor.pointer]}, {graph.specs[name].shape}, "
        f"np.{HOST_TYPES[tensor.dtype].__name__})"
        for name, tensor in outputs.items()
    ]
    return format_script(build, device, len(variable_names), _remove_unused_reshapes(lines), output_entries)


def format_script(
    build: GgmlBuild, device: GgmlDevice, tensor_count: int, lines: list[str], output_entries: list[str]
) -> str:
    """Return the script that opens `device`, and builds its graph with `lines`."""
    environment = ""
    if visible_devices := os.environ.get("GGML_VK_VISIBLE_DEVICES"):
        environment = f'\nos.environ.setdefault("GGML_VK_VISIBLE_DEVICES", {visible_devices!r})'
    thread_setup = ""
    if device.traits.kind == "cpu":
        thread_setup = f"\nbackend_library.ggml_backend_cpu_set_n_threads(backend, {get_thread_count()})"
    backend = build.load_backend(device.traits.kind)
    return SCRIPT_TEMPLATE.format(
        environment=environment,
        library_names=(build.base_path.name, backend.path.name),
        entry_point=backend.entry_point,
        index=device.index,
        thread_setup=thread_setup,
        context_bytes=2**20 + 2**11 * tensor_count,
        graph_capacity=2 * tensor_count,
        calls="\n".join(lines),
        usage=USAGE_WEIGHTS,
        outputs=", ".join(output_entries),
    )


def _save_leaves(
    builder: GgmlBuilder,
    variable_names: Mapping[int, str],
    tensors: Mapping[str, Array],
    output_directory: Path,
) -> None:
    """Save the contents of each leaf in `tensors.npz`, under the name of its variable in the script."""
    arrays: dict[str, Any] = {}
    for binding in builder.leaf_bindings.values():
        source_values = tensors[binding.source_name] if binding.source_name else np.empty(0)
        data = binding.prepare_data(source_values)
        if data.dtype.kind == "V":  # NumPy has no native bf16
            data = data.view(np.uint16)
        arrays[variable_names[binding.tensor.pointer]] = data
    np.savez(output_directory / "tensors.npz", **arrays)


def _remove_unused_reshapes(lines: list[str]) -> list[str]:
    kept_lines: list[str] = []
    used_variables: set[str] = set()
    for line in reversed(lines):
        if "ggml_reshape" not in line or line.split()[0] in used_variables:
            kept_lines.append(line)
            used_variables.update(re.findall(r"\bt\d+", line))
    return kept_lines[::-1]
