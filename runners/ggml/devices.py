"""The backends of a ggml build, and their devices.

Each backend's library is loaded directly, because ggml's registry silently omits one that fails to load.
"""

import ctypes
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from math import inf
from pathlib import Path
from typing import NamedTuple

import psutil

from ttsconform.runners.cores import list_usable_cores
from ttsconform.runners.ggml.api import GgmlApi, bind_function
from ttsconform.runners.ggml.contracts import GgmlTraits
from ttsconform.runners.ggml.libraries import find_libraries, list_backend_kinds, load_library
from ttsconform.runners.protocol import Unavailable

# A loadable backend exports ggml_backend_init. One that is built for linking exports
# ggml_backend_<kind>_reg, except that these kinds use another name.
REGISTRY_NAMES = {"hip": "cuda", "musa": "cuda", "vulkan": "vk"}


class GgmlBackend(NamedTuple):
    """A loaded backend library."""

    path: Path
    library: ctypes.CDLL
    registry: int
    device_count: int
    startup_log: str  # describes its devices
    entry_point: str  # the name of the function that returned `registry`


class PhysicalDevice(NamedTuple):
    """The properties of a Vulkan device that ggml does not report."""

    name: str
    is_software: bool
    max_buffer_bytes: int


@dataclass(frozen=True, kw_only=True)
class GgmlDevice:
    """An initialized device of a backend."""

    handle: int  # a ggml_backend_t
    index: int
    name: str
    driver: str
    is_software: bool
    max_tensor_bytes: float
    traits: GgmlTraits
    mode: str = ""  # selects the calls that engines make as an alternative to the default ones


class GgmlBuild:
    """The ggml libraries under `directory`. Backends are loaded on first use."""

    def __init__(self, directory: Path) -> None:
        os.environ.setdefault("GGML_NO_BACKTRACE", "1")  # otherwise an abort first starts a debugger
        self._library_paths = find_libraries(directory)
        self.base_path = self._library_paths["base"][0]
        self.api = GgmlApi(self.base_path)
        self.kinds = list_backend_kinds(directory)
        self._backends: dict[str, GgmlBackend] = {}

    def load_backend(self, kind: str) -> GgmlBackend:
        """Return the backend `kind`, loading it on the first call, or raise Unavailable."""
        if kind not in self.kinds:
            raise Unavailable(f"this ggml build has no {kind} backend, only {', '.join(self.kinds)}")
        if kind not in self._backends:
            self._backends[kind] = self._start_backend(kind)
        return self._backends[kind]

    def open_device(self, kind: str, index: int) -> GgmlDevice:
        """Initialize device `index` of the backend `kind`, or raise Unavailable."""
        backend = self.load_backend(kind)
        if not 0 <= index < backend.device_count:
            quantity = f"only {backend.device_count}" if backend.device_count else "no"
            details = " ".join(backend.startup_log.split()) or "check the driver"
            raise Unavailable(f"{backend.path} finds {quantity} {kind} device: {details}")
        device = self.api.backend_reg_dev_get(backend.registry, index)
        name = "" if kind == "cpu" else self.api.backend_dev_description(device).decode(errors="replace")
        handle = self.api.backend_dev_init(device, None)
        if not handle:
            raise Unavailable(f"{backend.path} could not start its {kind} device {name}")
        log_line = re.search(rf"(?:Device {index}:|ggml_vulkan: {index} =) (.*)", backend.startup_log)
        driver = log_line[1].removeprefix(name).strip(", ") if log_line else ""
        is_software = kind == "cpu"
        max_tensor_bytes = inf
        if kind == "cpu":
            thread_count = get_thread_count()
            bind_function(backend.library, ":pi", "ggml_backend_cpu_set_n_threads")(handle, thread_count)
            driver = f"{backend.path.name}, {thread_count} threads"
        if kind == "vulkan":
            for physical_device in _list_vulkan_devices():
                if physical_device.name == name:
                    is_software = physical_device.is_software
                    max_tensor_bytes = physical_device.max_buffer_bytes
        return GgmlDevice(
            handle=handle,
            index=index,
            name=name,
            driver=driver,
            is_software=is_software,
            max_tensor_bytes=max_tensor_bytes,
            traits=GgmlTraits(kind, driver, self._get_features(backend)),
        )

    def _start_backend(self, kind: str) -> GgmlBackend:
        path, library = _load_best_variant(self._library_paths[kind])
        if kind == "vulkan" and _has_only_software_vulkan_devices():
            os.environ.setdefault("GGML_VK_VISIBLE_DEVICES", "0")  # by default ggml hides software devices
        with self._capture_log() as log_lines:
            registry_function = f"ggml_backend_{REGISTRY_NAMES.get(kind, kind)}_reg"
            entry_point = bind_function(library, "p:", "ggml_backend_init", registry_function)
            registry = entry_point()
            device_count = self.api.backend_reg_dev_count(registry) if registry else 0
        return GgmlBackend(path, library, registry, device_count, "".join(log_lines), entry_point.__name__)

    @contextmanager
    def _capture_log(self) -> Iterator[list[str]]:
        lines: list[str] = []
        callback_type = ctypes.CFUNCTYPE(None, ctypes.c_int, ctypes.c_char_p, ctypes.c_void_p)
        callback = callback_type(lambda _level, text, _data: lines.append(text.decode(errors="replace")))
        self.api.log_set(callback, None)
        try:
            yield lines
        finally:
            self.api.log_set(None, None)

    def _get_features(self, backend: GgmlBackend) -> frozenset[str]:
        """Return the names of the options that `backend` was compiled with."""
        address = self.api.backend_reg_get_proc_address(backend.registry, b"ggml_backend_get_features")
        if not address:
            return frozenset()
        get_features = ctypes.CFUNCTYPE(ctypes.POINTER(ctypes.c_char_p), ctypes.c_void_p)(address)
        names_and_values = get_features(backend.registry)  # pairs of strings, terminated by a null name
        names: list[str] = []
        while name := names_and_values[2 * len(names)]:
            names.append(name.decode())
        return frozenset(names)


@cache
def load_build(directory: str) -> GgmlBuild:
    """Return the build under `directory`, loading it once per process."""
    return GgmlBuild(Path(directory).absolute())


def get_thread_count() -> int:
    """Return OMP_NUM_THREADS, or else one thread per usable physical core, as llama.cpp does.

    ggml's own default is 4 on every machine.
    """
    setting = os.environ.get("OMP_NUM_THREADS", "")
    if setting.isdecimal() and int(setting) > 0:
        return int(setting)
    return min(psutil.cpu_count(logical=False) or 1, len(list_usable_cores()))


def _load_best_variant(paths: list[Path]) -> tuple[Path, ctypes.CDLL]:
    """Load the variant with the highest score: a release has a CPU library for each processor generation."""
    libraries = {path: load_library(path) for path in paths}
    best_path = max(libraries, key=lambda path: _get_variant_score(libraries[path]))
    if _get_variant_score(libraries[best_path]) == 0:
        raise Unavailable(f"{best_path} is built for instructions that this processor lacks")
    return best_path, libraries[best_path]


def _get_variant_score(library: ctypes.CDLL) -> int:
    """Return the library's own rating of its fit to this processor: 0 if it cannot run."""
    return int(library.ggml_backend_score()) if hasattr(library, "ggml_backend_score") else 1


def _has_only_software_vulkan_devices() -> bool:
    devices = _list_vulkan_devices()
    return bool(devices) and all(device.is_software for device in devices)


@cache
def _list_vulkan_devices() -> list[PhysicalDevice]:
    import vulkan as vk  # loads the Vulkan driver, which the other backends do not need

    try:
        instance = vk.vkCreateInstance(vk.VkInstanceCreateInfo(), None)
    except vk.VkError:
        return []  # ggml gets the same error, and reports no device
    try:
        return [
            PhysicalDevice(
                name=properties.deviceName,
                is_software=properties.deviceType == vk.VK_PHYSICAL_DEVICE_TYPE_CPU,
                max_buffer_bytes=properties.limits.maxStorageBufferRange,
            )
            for properties in map(vk.vkGetPhysicalDeviceProperties, vk.vkEnumeratePhysicalDevices(instance))
        ]
    except vk.VkError:
        return []
    finally:
        vk.vkDestroyInstance(instance, None)
