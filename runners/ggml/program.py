"""A graph on one ggml backend. It uses no scheduler, so no node can fall back to another device."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from dataclasses import replace

import numpy as np

from ttsconform.fixtures.ops.encoding import Array
from ttsconform.fixtures.ops.graph import Graph
from ttsconform.runners.ggml.api import STATUS_ALLOC_FAILED, USAGE_WEIGHTS, GgmlApi
from ttsconform.runners.ggml.builder import (
    GUARD_PATTERN,
    HOST_TYPES,
    GgmlBuilder,
    GgmlTensor,
    LeafBinding,
    create_context,
    list_root_pointers,
)
from ttsconform.runners.ggml.devices import GgmlDevice
from ttsconform.runners.ggml.lowering import lower_graph
from ttsconform.runners.protocol import DeviceLost, NodeCallback, TooLarge


class GgmlProgram:
    """A ggml compute graph for `graph`, with its buffers allocated on `device`."""

    def __init__(self, api: GgmlApi, device: GgmlDevice, graph: Graph, weights: Mapping[str, Array]) -> None:
        self._api = api
        self._specs = graph.specs
        with ExitStack() as cleanup:
            if device.is_software and device.traits.kind == "vulkan":
                # Use a new backend instance. A backend reuses its descriptor sets, and lavapipe in Mesa 22.3
                # follows even their unused bindings to an earlier graph's freed buffers, corrupting the heap.
                handle = api.backend_dev_init(api.backend_get_device(device.handle), None)
                cleanup.callback(api.backend_free, handle)
                device = replace(device, handle=handle)
            self._backend = device.handle
            builder = GgmlBuilder(api, device, cleanup, has_guards=len(graph.nodes) == 1)
            results = lower_graph(builder, graph)
            self._outputs = {name: results[name] for name in graph.outputs}
            for pointer in list_root_pointers(self._outputs.values()):
                api.set_output(pointer)
            self._compute_graph = self._build_compute_graph(builder, results.values(), cleanup)
            self._allocate_buffers(builder, cleanup)
            self._guard_names = builder.guard_names
            for guard in self._guard_names:
                api.backend_tensor_set(guard, GUARD_PATTERN.ctypes.data, 0, GUARD_PATTERN.nbytes)

            self._bindings_by_source: dict[str | None, list[LeafBinding]] = defaultdict(list)
            for binding in builder.leaf_bindings.values():
                self._bindings_by_source[binding.source_name].append(binding)
            self._upload_leaves(None, np.empty(0))  # the constants
            for name in graph.weights:
                self._upload_leaves(name, weights[name])
            self._cleanup = cleanup.pop_all()

    def write(self, name: str, values: Array) -> None:
        """Copy the input `name` to every leaf that is derived from it."""
        self._upload_leaves(name, values)

    def run(self, entering: NodeCallback) -> None:
        """Compute the whole graph in one call, as an engine does, so that ggml can fuse its nodes."""
        status = self._api.backend_graph_compute(self._backend, self._compute_graph)
        if status == STATUS_ALLOC_FAILED:
            raise TooLarge("ggml could not allocate its working memory")
        if status:
            raise DeviceLost(f"ggml_backend_graph_compute returned the status {status}")

    def read(self, name: str) -> Array:
        """Return the output `name` in f32. A cache is returned without its padding rows."""
        tensor = self._outputs[name]
        values = np.empty(self._specs[name].shape, HOST_TYPES[tensor.dtype])
        self._api.backend_tensor_get(tensor.pointer, values.ctypes.data, 0, values.nbytes)
        return values.astype(np.float32, copy=False)

    def find_overwritten_guard(self) -> str | None:
        """Return the call whose result precedes a changed guard tensor, if there is one."""
        contents = np.empty_like(GUARD_PATTERN)
        for guard, name in self._guard_names.items():
            self._api.backend_tensor_get(guard, contents.ctypes.data, 0, contents.nbytes)
            if not np.array_equal(contents, GUARD_PATTERN):
                return name
        return None

    def close(self) -> None:
        """Free the buffers and contexts."""
        self._cleanup.close()

    def _build_compute_graph(
        self, builder: GgmlBuilder, results: Iterable[GgmlTensor], cleanup: ExitStack
    ) -> int:
        api = self._api
        capacity = 2 * (builder.leaf_pool.tensor_count + builder.node_pool.tensor_count)
        context = create_context(api, cleanup, api.graph_overhead_custom(capacity, False))
        compute_graph: int = api.new_graph_custom(context, capacity, False)
        # Add every result in graph order: nothing else orders a cache's reader before its next writer.
        for pointer in list_root_pointers(results):
            api.build_forward_expand(compute_graph, pointer)
        return compute_graph

    def _allocate_buffers(self, builder: GgmlBuilder, cleanup: ExitStack) -> None:
        api = self._api
        for context in builder.leaf_pool.contexts:
            buffer = api.backend_alloc_ctx_tensors(context, self._backend)
            if not buffer:
                raise TooLarge("ggml could not allocate the weights and inputs")
            cleanup.callback(api.backend_buffer_free, buffer)
            api.backend_buffer_set_usage(buffer, USAGE_WEIGHTS)
        if builder.guard_names:  # in creation order; a whole stage tests the engine's graph allocator instead
            for context in builder.node_pool.contexts:
                buffer = api.backend_alloc_ctx_tensors(context, self._backend)
                if not buffer:
                    raise TooLarge("ggml could not allocate the graph's intermediate tensors")
                cleanup.callback(api.backend_buffer_free, buffer)
            return
        allocator = api.gallocr_new(api.backend_get_default_buffer_type(self._backend))
        cleanup.callback(api.gallocr_free, allocator)
        is_reserved = api.gallocr_reserve(allocator, self._compute_graph)
        if not is_reserved or not api.gallocr_alloc_graph(allocator, self._compute_graph):
            raise TooLarge("ggml could not allocate the graph's intermediate tensors")

    def _upload_leaves(self, source_name: str | None, values: Array) -> None:
        for binding in self._bindings_by_source[source_name]:
            tensor = binding.tensor
            data = binding.prepare_data(values)
            expected_bytes = self._api.nbytes(tensor.pointer)
            if data.nbytes != expected_bytes:
                raise ValueError(
                    f"{source_name}: expected {expected_bytes} bytes for {tensor}, got {data.nbytes}"
                )
            self._api.backend_tensor_set(tensor.pointer, data.ctypes.data, 0, data.nbytes)
