"""The ggml runner: one device of one build."""

from collections.abc import Mapping
from ctypes import byref, c_size_t
from dataclasses import replace
from pathlib import Path
from typing import Self

from ttsconform.fixtures.native.ggml.graph import decode_payload, parse_node_name
from ttsconform.fixtures.ops.encoding import Array
from ttsconform.fixtures.ops.graph import Graph, Node
from ttsconform.runners.ggml.contracts import Contracts, describe_precision, list_contracts
from ttsconform.runners.ggml.devices import GgmlBuild, GgmlDevice
from ttsconform.runners.ggml.native_contracts import get_native_contract
from ttsconform.runners.ggml.native_program import NativeProgram
from ttsconform.runners.ggml.native_script import write_native_script
from ttsconform.runners.ggml.program import GgmlProgram
from ttsconform.runners.ggml.script import write_script
from ttsconform.runners.protocol import Description


class GgmlRunner:
    """The ggml `build` on `device`."""

    def __init__(self, build: GgmlBuild, device: GgmlDevice) -> None:
        self._build = build
        self._api = build.api
        self._device = device

    def describe(self) -> Description:
        """Return ggml's version and commit, and the device."""
        version = self._api.version().decode()
        commit = self._api.commit().decode()
        return Description(
            engine="ggml",
            version=version if commit in ("", "unknown") else f"{version} ({commit})",
            device=self._device.name,
            kind="cpu" if self._device.is_software else "gpu",
            driver=self._device.driver,
            precision=describe_precision(self._device.traits),
        )

    def contract(self, graph: Graph, node: Node) -> Contracts:
        """Return the arithmetics that ggml's source allows for `node`."""
        if graph.native_format:
            index = parse_node_name(node.output)
            return (get_native_contract(self._device.traits, decode_payload(graph), index),)
        return list_contracts(self._device.traits, graph, node, self._device.mode)

    def load(self, graph: Graph, weights: Mapping[str, Array]) -> GgmlProgram | NativeProgram:
        """Build the ggml graph, allocate its buffers, and upload `weights`."""
        if graph.native_format:
            return NativeProgram(self._build, self._device, decode_payload(graph))
        return GgmlProgram(self._api, self._device, graph, weights)

    def in_mode(self, mode: str) -> Self:
        """Return a runner on the same device that makes the calls of `mode`."""
        return type(self)(self._build, replace(self._device, mode=mode))

    def device_bytes(self) -> int:
        """Return the memory in use on the whole device, because ggml does not count its own allocations."""
        if self._device.is_software:
            return 0
        free_bytes = c_size_t()
        total_bytes = c_size_t()
        device = self._api.backend_get_device(self._device.handle)
        self._api.backend_dev_memory(device, byref(free_bytes), byref(total_bytes))
        return total_bytes.value - free_bytes.value

    def script(self, graph: Graph, tensors: Mapping[str, Array], output_directory: Path) -> str:
        """Save `tensors` in `output_directory`, and return source that makes the ggml calls for `graph`."""
        if graph.native_format:
            return write_native_script(self._build, self._device, decode_payload(graph), output_directory)
        return write_script(self._build, self._device, graph, tensors, output_directory)
