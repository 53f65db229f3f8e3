"""Runs a program under the hook, and steps through each graph that it computes."""

import os
import select
import socket
import struct
import subprocess
import tempfile
from collections.abc import Generator, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from ttsconform.fixtures.errors import InputError
from ttsconform.fixtures.native.ggml.tensor import NO_TENSOR, Tensor, decode_bytes, get_type_number
from ttsconform.fixtures.ops.encoding import Array
from ttsconform.golden.foreign.ggml.hook import compile_hook, format_static_link_flags

DESCRIBE, READ, COMPUTE, FINISH = range(4)
COMMAND = struct.Struct("3Q")
HEADER = struct.Struct("Q64s4096s")
DESCRIPTION = np.dtype(
    [
        ("type_number", "i4"),
        ("buffer", "u8"),
        ("shape", "i8", 4),
        ("strides", "u8", 4),
        ("op_number", "i4"),
        ("parameters", "V64"),
        ("flags", "i4"),
        ("sources", "u8", 10),
        ("view_source", "u8"),
        ("view_offset", "u8"),
        ("data", "u8"),
        ("name", "S64"),
        ("op", "S32"),
        ("base_op", "S32"),
        ("type", "S16"),
        ("is_valid", "i4"),
        ("is_weight", "i4"),
        ("is_host", "i4"),
        ("padding", "i4"),
    ],
    align=True,
)
OUTPUT_FLAG = 2
COMPUTE_FLAG = 16
POLL_SECONDS = 0.05
# With no GPU visible, an engine selects its CPU backend, so that a recording cannot hang a device.
HIDDEN_GPU_ENVIRONMENT = {
    "CUDA_VISIBLE_DEVICES": "-1",
    "HIP_VISIBLE_DEVICES": "-1",
    "GGML_VK_VISIBLE_DEVICES": "",
    "GGML_DISABLE_VULKAN": "1",
}


class LiveGraph:
    """A graph at which the program is paused. Its first `node_count` tensors are its nodes, in order."""

    def __init__(self, connection: socket.socket) -> None:
        self._connection = connection
        self._computed_count = 0
        node_count, commit, library_path = HEADER.unpack(self._receive_bytes(HEADER.size).data)
        self.node_count: int = node_count
        self.commit: str = commit.rstrip(b"\0").decode(errors="replace")
        self.library_path = os.fsdecode(library_path.rstrip(b"\0"))  # of ggml-base; empty if it is static
        addresses = self._receive_bytes(8 * node_count).view(np.uint64).tolist()
        descriptions = self._describe_tensors(addresses)
        self.data_addresses: list[int] = descriptions["data"].tolist()
        self.tensors = _convert_descriptions(descriptions, addresses)
        # A graph may hold branches that are not computed. Older releases never set the flag.
        is_enabled = descriptions["flags"][:node_count] & COMPUTE_FLAG
        self.node_indices = np.flatnonzero(is_enabled).tolist() or list(range(node_count))

    def compute_nodes(self, node_count: int) -> None:
        """Let the program continue until it has computed its first `node_count` nodes."""
        if node_count > self._computed_count:
            self._send_command(COMPUTE, node_count)
            self._computed_count = node_count

    def read_bytes(self, index: int) -> Array:
        """Return the current bytes of the tensor `index`. A later node may reuse that memory."""
        nbytes = self.tensors[index].nbytes
        if not self.data_addresses[index]:
            return np.zeros(nbytes, np.uint8)
        self._send_command(READ, self.data_addresses[index], nbytes)
        return self._receive_bytes(nbytes)

    def read_values(self, index: int) -> Array:
        """Return the current values of the tensor `index`, dequantized, with 4 axes in NumPy's order."""
        return decode_bytes(self.tensors[index], self.read_bytes(index))

    def finish_graph(self) -> None:
        """Compute the remaining nodes, and let the program continue."""
        self.compute_nodes(self.node_count)
        self._send_command(FINISH, 0)

    def _send_command(self, command: int, first: int, second: int = 0, *, data: bytes = b"") -> None:
        with suppress(ConnectionError):  # the next read, or the exit status, reports the program's failure
            self._connection.sendall(COMMAND.pack(command, first, second) + data)

    def _receive_bytes(self, nbytes: int) -> Array:
        data = np.empty(nbytes, np.uint8)
        remaining = data.data
        while remaining:
            received_count = 0
            with suppress(ConnectionError):
                received_count = self._connection.recv_into(remaining, 0, socket.MSG_WAITALL)
            if not received_count:
                raise InputError("the program crashed or failed while it computed a graph on the CPU")
            remaining = remaining[received_count:]
        return data

    def _describe_tensors(self, addresses: list[int]) -> Array:
        """Describe the tensors at `addresses` and all that they refer to, which are appended to it."""
        batches = []
        pending = addresses.copy()
        while pending:
            self._send_command(DESCRIBE, len(pending), data=np.array(pending).tobytes())
            batch = self._receive_bytes(len(pending) * DESCRIPTION.itemsize).view(DESCRIPTION)
            _validate_descriptions(batch)
            batches.append(batch)
            references = np.append(batch["sources"], batch["view_source"]).tolist()
            pending = sorted(set(references) - {0, *addresses})
            addresses += pending
        return np.concatenate(batches)


def trace_program(argv: Sequence[str], **process_options: Any) -> Generator[LiveGraph]:
    """Run `argv` on its CPU backend, and yield each graph before its first node is computed.

    `process_options` go to `subprocess.Popen`. Closing the generator kills the program. Raises InputError
    if the program fails or computes no graph.
    """
    with tempfile.TemporaryDirectory(prefix="ttsconform-") as name, socket.socket(socket.AF_UNIX) as listener:
        hook_path = compile_hook(Path(name))
        socket_path = str(Path(name, "socket"))
        listener.bind(socket_path)
        listener.listen()
        environment = os.environ | HIDDEN_GPU_ENVIRONMENT
        environment["LD_PRELOAD"] = f"{hook_path} {environment.get('LD_PRELOAD', '')}".strip()
        environment["TTSCONFORM_SOCKET"] = socket_path
        try:
            process = subprocess.Popen(argv, env=environment, **process_options)
        except OSError as error:
            raise InputError(f"cannot start {argv[0]}: {error.strerror}") from None
        graph_count = 0
        try:
            for connection in _accept_connections(listener, process):
                with connection:
                    graph = LiveGraph(connection)
                    yield graph
                    graph.finish_graph()
                graph_count += 1
        finally:
            process.kill()
            process.wait()
    if process.returncode:
        raise InputError(f"{argv[0]} failed with exit status {process.returncode}")
    if not graph_count:
        raise InputError(
            f"{argv[0]} computed no ggml graph. If it links ggml statically, build it with "
            f"-DBUILD_SHARED_LIBS=ON, or put these flags first in its link command:\n"
            f"  {format_static_link_flags()}"
        )


def _accept_connections(listener: socket.socket, process: subprocess.Popen[Any]) -> Iterator[socket.socket]:
    while process.poll() is None:
        if select.select([listener], [], [], POLL_SECONDS)[0]:
            yield listener.accept()[0]


def _validate_descriptions(descriptions: Array) -> None:
    has_op = descriptions["op"] == descriptions["base_op"]
    has_op |= np.isin(descriptions["base_op"], (b"UNARY", b"GLU"))
    if not (descriptions["is_valid"] & has_op).all():
        raise InputError("the program's ggml has another layout of `struct ggml_tensor` than upstream ggml")
    if not descriptions["is_host"].all():
        raise InputError("the program keeps tensors on a device: select its CPU backend for the recording")
    for type_name, type_number in set(descriptions[["type", "type_number"]].tolist()):
        with suppress(KeyError):
            if get_type_number(type_name.decode()) == type_number:
                continue
        raise InputError(f"the program uses the type {type_name.decode()} ({type_number}), which GGUF lacks")


def _convert_descriptions(descriptions: Array, addresses: list[int]) -> list[Tensor]:
    indices = {address: index for index, address in enumerate(addresses)} | {0: NO_TENSOR}
    columns = {name: descriptions[name].tolist() for name in DESCRIPTION.names or ()}
    tensors = []
    for index, sources in enumerate(columns["sources"]):
        while sources and not sources[-1]:
            sources.pop()
        tensor = Tensor(
            name=columns["name"][index].decode(errors="replace"),
            type=columns["type"][index].decode().lower(),
            shape=tuple(columns["shape"][index]),
            strides=tuple(columns["strides"][index]),
            op=columns["op"][index].decode(),
            base_op=columns["base_op"][index].decode(),
            op_number=columns["op_number"][index],
            parameters=columns["parameters"][index],
            sources=tuple(indices[address] for address in sources),
            view_source=indices[columns["view_source"][index]],
            view_offset=columns["view_offset"][index],
            is_weight=bool(columns["is_weight"][index]),
            is_output=bool(columns["flags"][index] & OUTPUT_FLAG),
        )
        tensors.append(tensor)
    return tensors
