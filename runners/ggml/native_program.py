"""A recorded ggml graph on one backend, with the types, strides and views that the program used."""

from collections import Counter
from contextlib import ExitStack
from math import sqrt

import numpy as np

from ttsconform.fixtures.native.ggml.graph import GgmlGraph, parse_node_name
from ttsconform.fixtures.native.ggml.tensor import NO_TENSOR, decode_bytes, view_elements
from ttsconform.fixtures.ops.encoding import Array
from ttsconform.fixtures.ops.precision import FORMATS
from ttsconform.runners.ggml.api import STATUS_ALLOC_FAILED, USAGE_WEIGHTS, bind_function
from ttsconform.runners.ggml.builder import create_context
from ttsconform.runners.ggml.devices import GgmlBuild, GgmlDevice
from ttsconform.runners.ggml.libraries import load_library
from ttsconform.runners.ggml.native_contracts import get_native_contract
from ttsconform.runners.ggml.native_tensors import TensorFactory
from ttsconform.runners.protocol import DeviceLost, Fallback, NodeCallback, TooLarge, Unsupported

UNWRITTEN_BYTE = 0xFF  # NaN in every float type
INT8_ROUNDOFF = 2.0**-8
SUMMING_OPS = ("MUL_MAT", "CONV_TRANSPOSE_1D", "FLASH_ATTN_EXT")


class NativeProgram:
    """`graph` with its buffers allocated on `device`."""

    def __init__(self, build: GgmlBuild, device: GgmlDevice, graph: GgmlGraph) -> None:
        self._api = api = build.api
        self._library = load_library(build.base_path)
        self._device = device
        self._graph = graph
        with ExitStack() as cleanup:
            self._backend = device.handle
            if device.is_software and device.traits.kind == "vulkan":  # GgmlProgram gives the reason
                self._backend = api.backend_dev_init(api.backend_get_device(device.handle), None)
                cleanup.callback(api.backend_free, self._backend)
            capacity = 2 * len(graph.tensors)
            context_bytes = capacity * api.tensor_overhead() + 2 * api.graph_overhead_custom(capacity, False)
            weights, inputs, nodes = (create_context(api, cleanup, context_bytes) for _ in range(3))
            factory = TensorFactory(build, graph)
            for tensor in graph.tensors:
                leaf_context = weights if tensor.is_weight else inputs
                factory.create_tensor(leaf_context if tensor.is_leaf else nodes, tensor)
            self._pointers = factory.pointers
            self._reject_unsupported_nodes()
            self._compute_graph = api.new_graph_custom(nodes, capacity, False)
            self._step_graph = api.new_graph_custom(nodes, 1, False)
            self._allocate_leaves(weights, cleanup, is_weight=True)
            self._allocate_leaves(inputs, cleanup, is_weight=False)
            self._allocate_nodes(cleanup)
            self._modified_inputs = {index: graph.load_leaf(index) for index in graph.list_modified_inputs()}
            self._cleanup = cleanup.pop_all()

    def write(self, name: str, values: Array) -> None:
        """Raise KeyError: the graph's payload holds all of its inputs."""
        raise KeyError(name)

    def run(self, entering: NodeCallback) -> None:
        """Compute the graph in one call, so that ggml can fuse its nodes; or, if it is stepped, each node."""
        for index, data in self._modified_inputs.items():
            self._write_bytes(index, data)
        if not self._graph.is_stepped:
            self._submit_graph(self._compute_graph)
            return
        clear_graph = bind_function(self._library, ":p", "ggml_graph_clear")
        add_node = bind_function(self._library, ":pp", "ggml_graph_add_node")
        for position, index in enumerate(self._graph.computing_indices):
            entering(position)
            clear_graph(self._step_graph)
            add_node(self._step_graph, self._pointers[index])
            self._submit_graph(self._step_graph)
            if index in self._graph.forced_values:
                self._force_output(index)
            elif self._graph.is_perturbed:
                self._perturb_output(index)

    def read(self, name: str) -> Array:
        """Return the node `name` with 4 axes, in f32 unless it holds integers."""
        index = parse_node_name(name)
        return decode_bytes(self._graph.tensors[index], self._read_bytes(index))

    def close(self) -> None:
        """Free the buffers and contexts."""
        self._cleanup.close()

    def _reject_unsupported_nodes(self) -> None:
        graph = self._graph
        rejected = [
            index
            for index in graph.computing_indices
            if not self._api.backend_supports_op(self._backend, self._pointers[index])
        ]
        if not rejected:
            return
        operands = [graph.tensors[each] for index in rejected for each in (index, *graph.list_inputs(index))]
        op_counts = Counter(graph.tensors[index].op for index in rejected)
        ops = ", ".join(f"{count} {op}" for op, count in op_counts.items())
        if self._device.traits.kind == "cpu":
            raise Unsupported(f"ggml's cpu backend does not support {ops}")
        largest_bytes = max(tensor.nbytes for tensor in operands)
        if largest_bytes > self._device.max_tensor_bytes:
            limit = f"the limit is {self._device.max_tensor_bytes:,}"
            raise TooLarge(f"{ops} needs a buffer of {largest_bytes:,} bytes; {limit}")
        copied_bytes = sum(tensor.packed_bytes for tensor in operands if not tensor.is_weight)
        raise Fallback(
            f"ggml's scheduler would run {ops} on the CPU, "
            f"and copy up to {copied_bytes:,} bytes to and from the device in each run"
        )

    def _allocate_leaves(self, context: int, cleanup: ExitStack, *, is_weight: bool) -> None:
        leaves = {
            index: tensor
            for index, tensor in enumerate(self._graph.tensors)
            if tensor.is_leaf and tensor.is_weight == is_weight and tensor.nbytes
        }
        if not leaves:
            return
        buffer = self._api.backend_alloc_ctx_tensors(context, self._backend)
        if not buffer:
            raise TooLarge("ggml could not allocate the weights and inputs")
        cleanup.callback(self._api.backend_buffer_free, buffer)
        if is_weight:
            self._api.backend_buffer_set_usage(buffer, USAGE_WEIGHTS)
        for index in leaves:
            self._write_bytes(index, self._graph.load_leaf(index))

    def _allocate_nodes(self, cleanup: ExitStack) -> None:
        api = self._api
        graph = self._graph
        for index in graph.computing_indices if graph.is_stepped else graph.outputs:
            api.set_output(self._pointers[index])  # the allocator never reuses an output's memory
            api.set_output(self._pointers[graph.get_root(index)])
        for pointer, tensor in zip(self._pointers, graph.tensors, strict=True):
            if not tensor.is_leaf:
                api.build_forward_expand(self._compute_graph, pointer)
        allocator = api.gallocr_new(api.backend_get_default_buffer_type(self._backend))
        cleanup.callback(api.gallocr_free, allocator)
        is_reserved = api.gallocr_reserve(allocator, self._compute_graph)
        if not is_reserved or not api.gallocr_alloc_graph(allocator, self._compute_graph):
            raise TooLarge("ggml could not allocate the graph's intermediate tensors")
        for index in graph.outputs:
            if graph.tensors[index].view_source == NO_TENSOR:
                self._write_bytes(index, np.full(graph.tensors[index].nbytes, UNWRITTEN_BYTE, np.uint8))

    def _submit_graph(self, compute_graph: int) -> None:
        status = self._api.backend_graph_compute(self._backend, compute_graph)
        if status == STATUS_ALLOC_FAILED:
            raise TooLarge("ggml could not allocate its working memory")
        if status:
            raise DeviceLost(f"ggml_backend_graph_compute returned the status {status}")

    def _force_output(self, index: int) -> None:
        tensor = self._graph.tensors[index]
        data = self._read_bytes(index)
        values = np.frombuffer(self._graph.forced_values[index], np.float64)
        view_elements(tensor, data)[...] = values.reshape(tensor.array_shape)
        self._write_bytes(index, data)

    def _perturb_output(self, index: int) -> None:
        """Add the error by which a fused kernel may differ: a rounding of the operands, or another order."""
        tensor = self._graph.tensors[index]
        if tensor.type != "f32" or tensor.view_source != NO_TENSOR:
            return
        contract = get_native_contract(self._device.traits, self._graph, index)
        roundoff = INT8_ROUNDOFF if contract.int8_block else FORMATS[contract.operand].roundoff
        data = self._read_bytes(index)
        values = view_elements(tensor, data)
        magnitude = np.abs(np.where(np.isfinite(values), values, 0))
        if tensor.op in SUMMING_OPS:
            magnitude = np.maximum(magnitude, magnitude.mean(axis=-1, keepdims=True))
            roundoff += FORMATS["f32"].roundoff * sqrt(self._graph.tensors[tensor.sources[0]].shape[0])
        noise = np.random.default_rng(index).standard_normal(values.shape, np.float32)
        values += (roundoff + FORMATS["f32"].roundoff) * magnitude * noise
        self._write_bytes(index, data)

    def _read_bytes(self, index: int) -> Array:
        data = np.empty(self._graph.tensors[index].nbytes, np.uint8)
        self._api.backend_tensor_get(self._pointers[index], data.ctypes.data, 0, data.nbytes)
        return data

    def _write_bytes(self, index: int, data: Array) -> None:
        self._api.backend_tensor_set(self._pointers[index], data.ctypes.data, 0, data.nbytes)
