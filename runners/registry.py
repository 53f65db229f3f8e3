"""Lists and selects backends, without importing any engine into this process."""

from collections.abc import Sequence
from dataclasses import replace
from importlib.metadata import entry_points
from pathlib import Path
from typing import get_args

from ttsconform.fixtures.errors import InputError
from ttsconform.fixtures.ops.graph import WeightType
from ttsconform.runners.backends import FAMILIES, FLOAT_TYPES, Backend
from ttsconform.runners.ggml import COMMON_MODES
from ttsconform.runners.ggml.libraries import list_backend_kinds
from ttsconform.runners.ggml.switches import SWITCHES as GGML_SWITCHES
from ttsconform.runners.isolation.process import WorkerFailure, call_in_worker
from ttsconform.runners.ort import describe_missing_build
from ttsconform.runners.ort.providers import HOST_PROVIDERS, PROVIDER_NAMES
from ttsconform.runners.ort.switches import SWITCHES as ORT_SWITCHES
from ttsconform.runners.protocol import Unavailable
from ttsconform.runners.torch.switches import SWITCHES as TORCH_SWITCHES

ENTRY_POINT_GROUP = "ttsconform.backends"
GGML_FAMILIES = {
    "cpu": "cpu",
    "cuda": "cuda",
    "hip": "rocm",
    "vulkan": "vulkan",
    "metal": "metal",
    "sycl": "sycl",
    "opencl": "opencl",
}
GGML_JIT_KINDS = ("vulkan", "sycl", "opencl", "webgpu", "openvino")  # these compile kernels on first use
GGML_ACCELERATOR_KINDS = ("blas", "zendnn")  # these only offload matrix products from the CPU backend
DEVICE_LISTING_TIMEOUT_SECONDS = 120


def _declare_torch_backend(kind: str, *, family: str, platforms: tuple[str, ...] = ()) -> Backend:
    modes = ["plain-attention", "f16-cache", "views"]
    if kind in ("cuda", "rocm"):
        modes.append("graph-replay")
    return Backend(
        name=f"torch-{kind}",
        factory="ttsconform.runners.torch:create",
        family=family,
        options={"kind": kind},
        weight_types=FLOAT_TYPES,
        modules=("torch",),
        platforms=platforms,
        how_to_get="Install your vendor's build of PyTorch: https://pytorch.org/get-started/locally/",
        modes=tuple(modes),
        switches=TORCH_SWITCHES.get(kind, {}),
    )


def _declare_ort_backend(kind: str, *, family: str, package: str, platforms: tuple[str, ...] = ()) -> Backend:
    advice = f"Install onnx and {package}, as the environment's only build of ONNX Runtime."
    missing_build = describe_missing_build()
    return Backend(
        name=f"ort-{kind}",
        factory="ttsconform.runners.ort:create",
        family=family,
        options={"kind": kind, "advice": advice},
        weight_types=("f32", "f16"),
        modules=() if missing_build else ("onnxruntime", "onnx"),  # advice to install them would not work
        platforms=platforms,
        how_to_get=advice,
        absent=missing_build,
        native_formats=("onnx",),
        switches=ORT_SWITCHES.get(kind, {}),
    )


def _declare_ggml_backend(
    device: str, *, library: str, label: str = "", absent: str = "", modes: tuple[str, ...] = COMMON_MODES
) -> Backend:
    kind, _, device_index = device.partition(":")
    if kind in GGML_ACCELERATOR_KINDS:
        absent = "it only offloads large matrix products from the CPU backend, and cannot run a graph alone"
    return Backend(
        name=f"ggml-{device}@{label}" if label else f"ggml-{device}",
        factory="ttsconform.runners.ggml:create",
        family=GGML_FAMILIES.get(kind, "other"),
        options={"library": library, "kind": kind, "index": int(device_index or 0)},
        weight_types=get_args(WeightType),
        modes=modes,
        absent=absent,
        native_formats=("ggml",),
        switches=GGML_SWITCHES.get(kind, {}),
        script_arguments=(library,),
        compiles_on_first_run=kind in GGML_JIT_KINDS,
    )


VULKAN_BACKEND = Backend(
    "vulkan", "ttsconform.runners.vulkan:create", family="vulkan", weight_types=FLOAT_TYPES
)
BUILT_IN_BACKENDS = (
    _declare_torch_backend("cpu", family="cpu"),
    _declare_ort_backend("cpu", family="cpu", package="onnxruntime"),
    VULKAN_BACKEND,
    _declare_torch_backend("cuda", family="cuda"),
    _declare_ort_backend("cuda", family="cuda", package="onnxruntime-gpu"),
    _declare_torch_backend("rocm", family="rocm"),
    _declare_ort_backend("migraphx", family="rocm", package="AMD's onnxruntime-migraphx"),
    _declare_torch_backend("mps", family="metal", platforms=("darwin",)),
    _declare_ort_backend("dml", family="directml", package="onnxruntime-directml", platforms=("win32",)),
)


def list_backends(ggml_libraries: Sequence[str] = ()) -> list[Backend]:
    """Return the built-in backends, the installed plugins, and a backend for each ggml device.

    `ggml_libraries` holds the values of `--ggml-lib`, each `DIR` or `LABEL=DIR`.
    """
    return [*BUILT_IN_BACKENDS, *_load_plugin_backends(), *_list_ggml_backends(ggml_libraries)]


def select_backends(name: str, known_backends: Sequence[Backend]) -> list[Backend]:
    """Return the backends that `name` selects, or raise InputError if it selects none.

    `name` is a backend or a family. `vulkan:1` is the backend `vulkan` on device 1.
    """
    name = name.strip()
    key = name.casefold()
    selected = (
        _select_by_name(key, known_backends)
        or _select_by_device_index(key)
        or _select_onnx_file_backend(key)
        or _select_absent_ggml_backend(key)
        or [backend for backend in known_backends if backend.family == key]
    )
    if not selected:
        names = ", ".join(backend.name for backend in known_backends)
        raise InputError(f"unknown backend {name!r}. Choose from {names}, or a family: {', '.join(FAMILIES)}")
    return selected


def _select_by_name(key: str, known_backends: Sequence[Backend]) -> list[Backend]:
    """Match the whole name, or the name without its `@label`."""
    return [
        backend
        for backend in known_backends
        if key in (backend.name.casefold(), backend.name.partition("@")[0])
    ]


def _select_by_device_index(key: str) -> list[Backend]:
    base_name, _, device_index = key.partition(":")
    if not device_index.isdecimal():
        return []
    return [
        replace(backend, name=key, options=backend.options | {"index": int(device_index)})
        for backend in BUILT_IN_BACKENDS
        if backend.name == base_name
    ]


def _select_onnx_file_backend(key: str) -> list[Backend]:
    """Declare a backend that runs only a user's own ONNX file. It is never selected by default."""
    engine, _, kind = key.partition("-")
    if engine == "ort" and kind in PROVIDER_NAMES:
        family = "cpu" if PROVIDER_NAMES[kind] in HOST_PROVIDERS else "other"
        backend = _declare_ort_backend(kind, family=family, package=f"a build with {PROVIDER_NAMES[kind]}")
        return [replace(backend, weight_types=(), compiles_on_first_run=True)]
    if engine == "openvino" and kind in ("cpu", "gpu", "npu"):
        backend = Backend(
            name=key,
            factory="ttsconform.runners.openvino:create",
            family="cpu" if kind == "cpu" else "other",
            options={"device": kind.upper()},
            weight_types=(),
            modules=("openvino", "onnx"),
            how_to_get="Install ttsconform with the extra `openvino`.",
            native_formats=("onnx",),
            compiles_on_first_run=True,
        )
        return [backend]
    return []


def _select_absent_ggml_backend(key: str) -> list[Backend]:
    engine, _, kind = key.partition("-")
    if engine != "ggml" or kind not in GGML_FAMILIES:
        return []
    reason = "no ggml build offers it. Pass --ggml-lib with the directory of a build that does."
    return [_declare_ggml_backend(kind, library="", absent=reason)]


def _load_plugin_backends() -> list[Backend]:
    backends = []
    for entry_point in entry_points(group=ENTRY_POINT_GROUP):
        try:
            backends.append(replace(entry_point.load(), name=entry_point.name))
        except Exception as error:
            reason = f"its entry point {entry_point.value} does not give a Backend: {error!r}"
            backends.append(Backend(entry_point.name, factory="", absent=reason))
    return backends


def _list_ggml_backends(libraries: Sequence[str]) -> list[Backend]:
    backends = [
        _declare_ggml_backend(device, library=str(directory), label=label, modes=modes)
        for directory, label in _label_ggml_builds(libraries).items()
        for device, modes in _list_ggml_devices(directory).items()
    ]
    if len({backend.name for backend in backends}) < len(backends):
        raise InputError("two --ggml-lib directories have one name: label them, as in --ggml-lib old=DIR")
    return backends


def _label_ggml_builds(libraries: Sequence[str]) -> dict[Path, str]:
    """Return each build's label by its directory.

    With several builds, one without a label takes the first path component that not all of them share.
    """
    labels: dict[Path, str] = {}
    for library in libraries:
        label = ""
        path = library
        if not Path(library).exists():  # an existing path may contain "="
            label, _, path = library.rpartition("=")
        labels[Path(path).expanduser().resolve()] = label
    if len(labels) < 2:
        return labels
    shared_parts = set.intersection(*(set(directory.parts) for directory in labels))
    for directory, label in labels.items():
        if not label:
            distinct_parts = (part for part in directory.parts if part not in shared_parts)
            labels[directory] = next(distinct_parts, directory.name)
    return labels


def _list_ggml_devices(directory: Path) -> dict[str, tuple[str, ...]]:
    """Return the modes of each of a build's devices, such as `cpu`, `cuda` and `cuda:1`.

    A backend that does not load or has no device is listed too, so that its start reports the cause.
    """
    try:
        kinds = list_backend_kinds(directory)
    except Unavailable as error:
        raise InputError(f"--ggml-lib {directory}: {error}") from None
    devices = {}
    for kind in kinds:
        is_accelerator = kind in GGML_ACCELERATOR_KINDS
        device_count, modes = (0, COMMON_MODES) if is_accelerator else _query_ggml_backend(directory, kind)
        devices[kind] = modes
        devices |= {f"{kind}:{index}": modes for index in range(1, device_count)}
    return devices


def _query_ggml_backend(directory: Path, kind: str) -> tuple[int, tuple[str, ...]]:
    """Query one backend in its own worker, because loading it may crash or hang."""
    try:
        return call_in_worker(
            "ttsconform.runners.ggml:query_backend",
            {"library": str(directory), "kind": kind},
            tuple[int, tuple[str, ...]],
            timeout_seconds=DEVICE_LISTING_TIMEOUT_SECONDS,
            activity="loading the libraries",
        )
    except WorkerFailure as failure:
        if failure.verdict == "not-run":  # ggml-base does not load
            raise InputError(f"--ggml-lib {directory}: {failure}\n{failure.output}".strip()) from None
        return 0, COMMON_MODES
