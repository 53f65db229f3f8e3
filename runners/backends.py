"""The declaration of a backend."""

import sys
from dataclasses import dataclass, field
from importlib.util import find_spec
from typing import Any

from ttsconform.fixtures.ops.graph import NativeFormat, WeightType

FAMILIES = ("cpu", "cuda", "rocm", "vulkan", "metal", "directml", "sycl", "opencl", "other")
FLOAT_TYPES: tuple[WeightType, ...] = ("f32", "f16", "bf16")


@dataclass(frozen=True)
class Backend:
    """The declaration of an engine on a device: how to create its runner, and what that runner accepts."""

    name: str
    factory: str  # "module:function"; the worker calls it with `options` to create the runner
    family: str = "cpu"  # its pytest marker
    options: dict[str, Any] = field(default_factory=dict)
    weight_types: tuple[WeightType, ...] = ("f32",)
    modules: tuple[str, ...] = ()  # the modules that must be installed
    platforms: tuple[str, ...] = ()  # the supported values of sys.platform; empty for all
    how_to_get: str = ""  # installation advice, shown when one of `modules` is missing
    modes: tuple[str, ...] = ()  # the arguments that its runner's `in_mode` accepts
    absent: str = ""  # why it cannot run, if that is known without starting it
    switches: dict[str, str] = field(default_factory=dict)  # environment variables that disable fast paths
    script_arguments: tuple[str, ...] = ()  # the command-line arguments of its reproduction scripts
    ops: tuple[str, ...] = ()  # if not empty, it gets only the cases that consist of these ops
    native_formats: tuple[NativeFormat, ...] = ()  # the native graphs that its runner loads
    compiles_on_first_run: bool | None = None  # None selects the default for `family`

    def __post_init__(self) -> None:
        if self.compiles_on_first_run is None:
            # Vulkan engines and drivers compile each kernel in its first run: up to 7 s on an H200.
            object.__setattr__(self, "compiles_on_first_run", self.family == "vulkan")

    def get_unavailable_reason(self) -> str:
        """Return why the backend cannot run here, or "" if only starting it can tell."""
        if self.platforms and sys.platform not in self.platforms:
            return "it does not exist on this operating system"
        for module in self.modules:
            if not find_spec(module):
                return f"{module} is not installed. {self.how_to_get}"
        return self.absent
