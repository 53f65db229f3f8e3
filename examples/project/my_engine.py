"""An engine with two kernels, and the runner through which ttsconform calls them."""

import os

import numpy as np

from ttsconform.fixtures.ops.precision import Contract
from ttsconform.runners.backends import Backend
from ttsconform.runners.protocol import Description

VERSION = os.environ.get("MY_ENGINE_VERSION", "1.0")  # set it to 1.1 to try an upgrade


def snake(x, frequency, gain):
    return x + gain[:, None] * np.sin(frequency[:, None] * x) ** 2


def tanh(x):
    return np.clip(x, -1, 1) if VERSION == "1.0" else np.tanh(x)


KERNELS = {"snake": snake, "tanh": tanh}
BACKEND = Backend("my-engine", "my_engine:Runner", ops=tuple(KERNELS))


class Runner:
    def describe(self):
        return Description("my-engine", VERSION, device="", kind="cpu", driver="", precision="all f32")

    def contract(self, graph, node):
        return Contract()

    def load(self, graph, weights):
        return Program(graph.nodes, dict(weights))


class Program:
    def __init__(self, nodes, tensors):
        self.nodes = nodes
        self.tensors = tensors

    def write(self, name, values):
        self.tensors[name] = values

    def run(self, entering):
        for node in self.nodes:
            self.tensors[node.output] = KERNELS[node.op](*map(self.tensors.get, node.inputs), **node.attrs)

    def read(self, name):
        return self.tensors[name]

    def close(self):
        self.tensors.clear()
