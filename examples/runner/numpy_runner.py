"""A complete runner. Its engine is the table of numpy kernels: put your own engine's calls there."""

import numpy as np

from ttsconform.fixtures.ops.precision import Contract
from ttsconform.runners.backends import Backend
from ttsconform.runners.protocol import Description, Unsupported

# The suite's own process imports this module, so import a driver inside Runner, and not up here.
BACKEND = Backend("numpy", "numpy_runner:Runner", family="cpu", weight_types=("f32",))


def rms_norm(x, gain, *, eps):
    groups = x.reshape(-1, len(gain))
    return (groups / np.sqrt(np.mean(groups**2, axis=-1, keepdims=True) + eps) * gain).reshape(x.shape)


KERNELS = {
    "linear": lambda x, weight, bias=0: x @ weight.T + bias,
    "rms_norm": rms_norm,
    "snake": lambda x, frequency, gain: x + gain[:, None] * np.sin(frequency[:, None] * x) ** 2,
    "tanh": np.tanh,
    "add": np.add,
}


class Runner:
    def describe(self):
        return Description("numpy", np.__version__, device="", kind="cpu", driver="", precision="all f32")

    def contract(self, graph, node):
        return Contract()  # f32 throughout; TF32 products would be Contract(operand="tf32")

    def load(self, graph, weights):
        for node in graph.nodes:
            if node.op not in KERNELS:
                raise Unsupported(f"{node.output}: there is no {node.op} kernel")
        return Program(graph, dict(weights))


class Program:
    def __init__(self, graph, tensors):
        self.graph, self.tensors = graph, tensors

    def write(self, name, values):
        self.tensors[name] = np.array(values)

    def run(self, entering):
        for index, node in enumerate(self.graph.nodes):
            entering(index)  # so that a hang or crash names its node
            operands = [self.tensors[name] for name in node.inputs]
            self.tensors[node.output] = KERNELS[node.op](*operands, **node.attrs)
        # A GPU engine waits for its device here.

    def read(self, name):
        return self.tensors[name]

    def close(self):
        self.tensors.clear()
