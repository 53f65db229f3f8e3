"""Creates the `ggml_tensor` structs of a recorded graph. No function of ggml's builds an arbitrary node."""

import ctypes
from ctypes import c_int32, c_int64, c_size_t, c_uint8, c_void_p

from ttsconform.fixtures.native.ggml.graph import GgmlGraph
from ttsconform.fixtures.native.ggml.tensor import NO_TENSOR, Tensor, get_type_number
from ttsconform.runners.ggml.api import bind_function
from ttsconform.runners.ggml.devices import GgmlBuild
from ttsconform.runners.ggml.libraries import load_library
from ttsconform.runners.protocol import Unsupported

LAST_UPSTREAM_OP = "GLU"
# Their parameters are addresses of functions in the recorded program.
CALLBACK_OPS = ("CUSTOM", "MAP_CUSTOM1", "MAP_CUSTOM2", "MAP_CUSTOM3")


class TensorFields(ctypes.Structure):
    """The fields of `struct ggml_tensor` that precede its name."""

    _fields_ = (
        ("type", c_int32),
        ("buffer", c_void_p),
        ("ne", c_int64 * 4),
        ("nb", c_size_t * 4),
        ("op", c_int32),
        ("op_params", c_uint8 * 64),
        ("flags", c_int32),
        ("src", c_void_p * 10),
        ("view_src", c_void_p),
        ("view_offs", c_size_t),
        ("data", c_void_p),
    )


class TensorFactory:
    """Creates the tensors of `graph` in `build`, whose op numbers may differ from the recorded build's."""

    def __init__(self, build: GgmlBuild, graph: GgmlGraph) -> None:
        self.pointers: list[int] = []
        self._api = build.api
        library = load_library(build.base_path)
        self._get_name_address = bind_function(library, "p:p", "ggml_get_name")
        get_op_name = bind_function(library, "s:i", "ggml_op_name")
        self._op_numbers: dict[str, int] = {}
        while LAST_UPSTREAM_OP not in self._op_numbers:
            number = len(self._op_numbers)
            self._op_numbers[get_op_name(number).decode()] = number
        # ggml does not export the number of its ops, so only the recorded build is known to have later ones.
        if graph.commit == self._api.commit().decode():
            for tensor in graph.tensors:
                if tensor.op_number > self._op_numbers[LAST_UPSTREAM_OP]:
                    self._op_numbers.setdefault(tensor.base_op, tensor.op_number)

    def create_tensor(self, context: int, tensor: Tensor) -> None:
        """Append `tensor`, the next one of the graph, to `pointers`. Raises Unsupported for an unknown op."""
        if tensor.base_op not in self._op_numbers:
            raise Unsupported(f"this ggml build has no op {tensor.base_op}")
        pointer = self._api.new_tensor_4d(context, get_type_number(tensor.type), *tensor.shape)
        if self._get_name_address(pointer) != pointer + ctypes.sizeof(TensorFields):
            raise Unsupported("this ggml build has another layout of `struct ggml_tensor` than upstream ggml")
        self.pointers.append(pointer)
        fields = TensorFields.from_address(pointer)
        fields.nb[:] = tensor.strides
        fields.op = self._op_numbers[tensor.base_op]
        fields.op_params[: len(tensor.parameters)] = tensor.parameters
        fields.src[: len(tensor.sources)] = [self._get_pointer(source) for source in tensor.sources]
        fields.view_src = self._get_pointer(tensor.view_source)
        fields.view_offs = tensor.view_offset
        op = self._api.op_desc(pointer).decode()
        if op in CALLBACK_OPS:
            raise Unsupported(f"{op} calls a function of the recorded program, so it cannot be replayed")
        if op != tensor.op:
            raise Unsupported(f"the number of {tensor.op} means {op} in this ggml build")

    def _get_pointer(self, index: int) -> int | None:
        return None if index == NO_TENSOR else self.pointers[index]
