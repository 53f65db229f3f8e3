"""ONNX Runtime with faults injected into the worker's host code.

The environment variable INJECTED_FAULTS holds a JSON object that maps an op to the name of its fault.
The faults write their marker files and logs to INJECTED_FAULTS_DIRECTORY.
"""

import ctypes
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from ttsconform.fixtures.ops.precision import Contract
from ttsconform.runners.backends import Backend
from ttsconform.runners.protocol import DeviceLost, TooLarge, Unavailable, Unsupported

FACTORY = "helpers.injected_faults:FaultInjectingRunner"
BACKEND = Backend("planted", FACTORY)  # the name that tests/formats/expectations.toml uses
TWIN = Backend("twin", FACTORY, options={"is_healthy": True})
LOAD_ERRORS = {"unsupported": Unsupported, "too-large": TooLarge}


def get_marker_path(file_name):
    return Path(os.environ["INJECTED_FAULTS_DIRECTORY"], file_name)


class FaultInjectingRunner:
    """Wraps the ONNX Runtime CPU runner. With `is_healthy`, it ignores INJECTED_FAULTS."""

    def __init__(self, is_healthy=False):
        from ttsconform.runners.ort import create  # only the worker imports the engine

        self.runner = create("cpu")
        self.describe = self.runner.describe
        self.contract = self.runner.contract
        self.faults = {} if is_healthy else json.loads(os.environ["INJECTED_FAULTS"])
        if self.faults.get("contract") == "bf16":
            self.contract = lambda graph, node: Contract("bf16", trig_error=10)
        if self.faults.get("start"):
            os.abort()
        if get_marker_path("lost").exists():  # after a device loss, the supervisor's check must fail
            self.faults = {"add": "wrong", "mul": "wrong"}

    def load(self, graph, weights):
        for node in graph.nodes:
            error_type = LOAD_ERRORS.get(self.faults.get(node.op))
            if error_type:
                raise error_type(f"no {node.op} here")
        return FaultInjectingProgram(graph, self.runner.load(graph, weights), self.faults)


class FaultInjectingProgram:
    """Injects timing and process faults in `run`, and value faults in `read`."""

    def __init__(self, graph, program, faults):
        self.graph = graph
        self.program = program
        self.faults = faults
        self.run_count = 0
        self.write = program.write
        self.close = program.close

    def run(self, entering):
        self.run_count += 1
        for index, node in enumerate(self.graph.nodes):
            entering(index)
            input_length = self.graph.specs[node.inputs[0]].shape[-1]
            self.inject_run_fault(self.faults.get(node.op), input_length)
        self.program.run(entering)

    def inject_run_fault(self, fault, input_length):
        match fault:
            case "slow":
                time.sleep(0.5)
            case "late":
                time.sleep(0.03)
            case "cold" if self.run_count == 1:
                time.sleep(0.8)
            case "quadratic":
                sleep_seconds = 0.02 * (input_length / 640) ** 2
                with get_marker_path("sleeps").open("a") as log_file:
                    print(sleep_seconds, file=log_file)
                time.sleep(sleep_seconds)
            case "endless":
                signal.signal(signal.SIGTERM, signal.SIG_IGN)
                subprocess.Popen([sys.executable, "-c", "import time; time.sleep(120)"])
                get_marker_path("looping").touch()
                while True:
                    print("still going " * 100)
            case "greedy":
                allocations = []
                while len(allocations) < 64:
                    allocations.append(b"x" * 2**27)
                    time.sleep(0.01)
            case "vanishes":
                raise Unavailable("the device is gone")
            case "full-disk":
                output_path = Path(tempfile.gettempdir(), "outputs")
                output_path.unlink(missing_ok=True)
                output_path.symlink_to("/dev/full")
            case "log-command":
                print("\n::error::from the engine's log", file=sys.stderr)
                raise RuntimeError("failed\n::error::from the exception")
            case "segfault":
                ctypes.string_at(0)
            case "abort":
                print("assertion failed: </script> ne0 < 65536", file=sys.stderr)
                os.abort()
            case "lost":
                get_marker_path("lost").touch()
                raise DeviceLost("the driver reset the device")

    def read(self, name):
        values = self.program.read(name).copy()
        producer = next(node for node in self.graph.nodes if name in node.outputs)
        match self.faults.get(producer.op):
            case "wrong":
                values.flat[values.size // 2] += 0.01
            case "wrong-past-65535":
                values[..., 65_535:] = 0
            case "wrong-later" if self.run_count > 1:
                values *= 2
            case "wrong-shape":
                return values[..., :-1]
        return values
