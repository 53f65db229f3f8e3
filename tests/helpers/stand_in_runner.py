"""A numpy engine whose worker misbehaves in one named way, for tests of the verdict rules."""

import time
from pathlib import Path

import numpy as np
from msgspec.structs import replace

from ttsconform.fixtures.ops.precision import Contract
from ttsconform.runners.backends import Backend
from ttsconform.runners.protocol import TooLarge
from ttsconform.suites.cases.tiers import ALL_WEIGHT_TYPES
from ttsconform.tools.scorecard.correct_variants import PLAIN_VARIANT
from ttsconform.tools.scorecard.runner import VariantRunner

TESTS_DIRECTORY = Path(__file__).parents[1]
F16_SUMS = Contract("f16", "f16", "f16")


def create_backend(behaviour, name="stand-in", **options):
    options = {"behaviour": behaviour, **options}
    return Backend(name, f"{__name__}:StandInRunner", options=options, weight_types=ALL_WEIGHT_TYPES)


class StandInRunner(VariantRunner):
    """`op` limits the behaviour to that op's cases; `kind` and `contract` are what the runner declares."""

    def __init__(self, behaviour, op=None, kind="cpu", contract=None, max_length=0):
        super().__init__(PLAIN_VARIANT)
        self.behaviour = behaviour
        self.op = op
        self.kind = kind
        self.declared = [Contract(**fields) for fields in contract or [{}]]
        self.max_length = max_length

    def describe(self):
        device = "Stand-in GPU" if self.kind == "gpu" else ""
        return replace(super().describe(), kind=self.kind, device=device, precision="all f32")

    def contract(self, graph, node):
        return self.declared

    def load(self, graph, weights):
        is_affected = self.op is None or [node.op for node in graph.nodes] == [self.op]
        behaviour = self.behaviour if is_affected else ""
        is_traced_stage = len(graph.outputs) == len(graph.nodes) > 1
        longest_axis = max(size for spec in graph.inputs.values() for size in spec.shape)
        if behaviour == "load-raises":
            raise RuntimeError("load always fails")
        if behaviour == "zeros-then-out-of-memory" and is_traced_stage:
            raise MemoryError
        if behaviour == "out-of-memory" and longest_axis > self.max_length:
            raise TooLarge("out of device memory")
        return StandInProgram(super().load(graph, weights), graph, behaviour)


class StandInProgram:
    def __init__(self, program, graph, behaviour):
        self.program = program
        self.graph = graph
        self.behaviour = behaviour
        self.write = program.write
        self.close = program.close
        self.run_count = 0
        self.is_pending = False

    def run(self, entering):
        self.run_count += 1
        start_time = time.perf_counter()
        self.program.run(entering)
        match self.behaviour:
            case "hang":
                time.sleep(60)
            case "asynchronous":
                self.is_pending = True
            case "slow-every-second-call" if self.run_count % 2 == 0:
                time.sleep(0.3)
            case "late":
                time.sleep(0.1)
            case "uniformly-slow":
                time.sleep(19 * (time.perf_counter() - start_time))

    def read(self, name):
        if self.is_pending:
            self.is_pending = False
            time.sleep(0.3)
        values = np.array(self.program.read(name))
        match self.behaviour:
            case "zeros" | "zeros-then-out-of-memory":
                values[:] = 0
            case "loud-when-fused" if len(self.graph.nodes) > len(self.graph.outputs):
                values *= 1.1
            case "one-element" if values.size > 100_000:
                values.flat[values.size // 3 + 7] += 0.5
            case "second-call-only" if self.run_count == 2:
                values *= 2
            case "nondeterministic":
                values = np.nextafter(values, np.float32((-1) ** self.run_count * np.inf))
            case "f16-from-five-rows" if values.size // values.shape[-1] >= 5 and np.any(values % 1):
                values = values.astype(np.float16)
            case "one-pass-variance":
                values = self._normalize_in_one_pass(values)
        return values

    def _normalize_in_one_pass(self, values):
        """Return NaN where E[x^2] - mean^2, with a running f32 sum, is negative."""
        x = self.program.read(self.graph.nodes[0].inputs[0])
        mean_square = np.cumsum(x * x, axis=-1, dtype=np.float32)[..., -1:] / x.shape[-1]
        return np.where(mean_square - x.mean(axis=-1, keepdims=True) ** 2 < -1e-5, np.nan, values)
