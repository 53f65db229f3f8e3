"""Small ONNX models, a backend that injects faults into them, and in-process runs of their cases."""

import os
from itertools import count

import msgspec
import numpy as np
import onnx
import onnx.parser
from onnx import helper, numpy_helper

from ttsconform.fixtures.native.onnx.payload import decode_payload, encode_payload
from ttsconform.golden.foreign.onnx_model import record_onnx
from ttsconform.golden.store import open_golden
from ttsconform.runners.backends import Backend
from ttsconform.suites.cases.tiers import TIERS
from ttsconform.suites.native.onnx import generate_cases

HEADER = '<ir_version: 10, opset_import: ["": 20, "com.microsoft": 1]>'
MILD_GAIN = 1.001
FAULTY_BACKEND = Backend(
    "faulty", "helpers.onnx_support:FaultyRunner", weight_types=(), native_formats=("onnx",)
)
_golden_numbers = count()


def build_model(nodes, signature="(float[1, 4, T] x) => (float[] y)", **weights):
    """Parse `nodes`. Each of `weights` is an array, or the shape of seeded f32 values."""
    model = onnx.parser.parse_model(f"{HEADER} g {signature} {{ {nodes} }}")
    generator = np.random.default_rng(1)
    for name, weight in weights.items():
        values = generator.normal(size=weight).astype(np.float32) if isinstance(weight, tuple) else weight
        model.graph.initializer.append(numpy_helper.from_array(np.asarray(values), name))
    return model


def create_signal(length=9, channel_count=4):
    """Return seeded inputs for the default signature."""
    return {"x": np.random.default_rng(length).normal(size=(1, channel_count, length))}


def check_model(run, backend_name, directory, model, inputs, original=None):
    """Record `model` and run its cases. Return the results by op type, or by name for a whole graph."""
    directory = directory / f"model-{next(_golden_numbers)}"
    directory.mkdir()
    onnx.save(model, directory / "model.onnx")
    if original:
        onnx.save(original, directory / "original.onnx")
    record_onnx(
        directory / "model.onnx",
        inputs,
        directory / "golden",
        original_path=directory / "original.onnx" if original else None,
        has_portable_cases=False,
    )
    cases = generate_cases(open_golden(directory / "golden"), TIERS["smoke"])
    return {case.op or case.node_name: run.run_case(backend_name, case) for case in cases}


def list_failures(results):
    """Return the verdict and the message of each result that is not a pass."""
    return {key: (each.verdict, each.message) for key, each in results.items() if each.verdict != "pass"}


def inject_gain(model, node_names, gain=MILD_GAIN):
    """Multiply the first output of each of the nodes `node_names` by `gain`."""
    nodes = []
    for node in model.graph.node:
        nodes.append(node)
        if node.name in node_names:
            name = node.output[0]
            node.output[0] = f"{name}:right"
            nodes.append(helper.make_node("Constant", [], [f"{name}:gain"], value_float=gain))
            nodes.append(helper.make_node("Mul", [f"{name}:right", f"{name}:gain"], [name]))
    model.graph.ClearField("node")
    model.graph.node.extend(nodes)


class FaultyRunner:
    """ONNX Runtime's CPU provider, with a fault in each of `gain_names` and in nodes with these names:

    `loud*` has a mild gain. `abort` ends the process. `fused` has that gain while GemmActivationFusion is
    enabled, and `unloadable` fails to load while ConstantFolding is. `stale` drifts with each new feed.
    `invalid` is NaN in an optimized session.
    """

    def __init__(self, gain_names=()):
        from ttsconform.runners.ort import create

        self._runner = create("cpu")
        self._gain_names = set(gain_names)
        self.describe = self._runner.describe
        self.contract = self._runner.contract

    def load(self, graph, weights):
        if not graph.native_format:
            return self._runner.load(graph, weights)
        payload = decode_payload(graph.native_payload)
        model = onnx.ModelProto.FromString(payload.model)
        names = {node.name for node in model.graph.node}
        is_optimized = payload.optimization != "none"
        if "abort" in names:
            os.abort()
        if "unloadable" in names and is_optimized and "ConstantFolding" not in payload.disabled_optimizers:
            raise RuntimeError("the optimized graph is invalid")
        gain_names = self._gain_names | {name for name in names if name.startswith("loud")}
        if is_optimized and "GemmActivationFusion" not in payload.disabled_optimizers:
            gain_names.add("fused")
        inject_gain(model, gain_names)
        inject_gain(model, {"invalid"} if is_optimized else set(), np.nan)
        payload = msgspec.structs.replace(payload, model=model.SerializeToString())
        program = self._runner.load(
            msgspec.structs.replace(graph, native_payload=encode_payload(payload)), {}
        )
        return DriftingProgram(program) if "stale" in names and len(payload.feeds) > 1 else program


class DriftingProgram:
    """A program whose outputs are too loud once it has run twice."""

    def __init__(self, program):
        self._program = program
        self._run_count = 0
        self.write = program.write
        self.close = program.close

    def run(self, entering):
        self._run_count += 1
        self._program.run(entering)

    def read(self, name):
        return self._program.read(name) * (MILD_GAIN if self._run_count > 2 else 1)
