"""Specialized shaders and their launches: the output of lowering."""

from collections.abc import Mapping
from typing import NamedTuple

from ttsconform.runners.vulkan.tensors import TensorView

WRITABLE_BINDINGS = ("y", "k_cache", "v_cache")  # shaders only read their other bindings


class Kernel(NamedTuple):
    """A shader variant and the values of its specialization constants. It compiles to one pipeline."""

    shader_name: str
    constants: tuple[tuple[str, int], ...]


class KernelLaunch(NamedTuple):
    """A kernel with its arguments. The scheduler may split a launch into several dispatches."""

    label: str
    kernel: Kernel
    views: Mapping[str, TensorView]  # by the shader's binding names
    parameters: Mapping[str, float]  # push constants
    group_count: int
    cost_flops: float  # memory traffic is converted to FLOPs and included
