"""The declared properties of backends."""

import subprocess
import sys

import pytest

from ttsconform.runners.backends import Backend
from ttsconform.runners.registry import BUILT_IN_BACKENDS, select_backends

# `sys.modules[name] = None` makes a module unavailable, as if it were not installed.
PYTHON_3_15_SCRIPT = """
import sys
import ttsconform.runners.isolation.process
sys.version_info = (3, 15, 0)
sys.modules["onnxruntime"] = None
from ttsconform.runners.registry import BUILT_IN_BACKENDS
for backend in BUILT_IN_BACKENDS:
    if backend.name.startswith("ort-") and not backend.platforms:
        print(backend.get_unavailable_reason())
"""


def run_python(script):
    return subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout


def test_ort_backends_on_python_3_15_advise_python_3_14():
    expected = "ONNX Runtime has no build for Python 3.15. Use Python 3.14 to test it."
    assert run_python(PYTHON_3_15_SCRIPT).splitlines() == [expected] * 3


def test_listing_backends_imports_no_engine():
    script = "import sys, ttsconform.runners.registry as r; r.list_backends(); print(*sys.modules)"
    assert not {"torch", "onnxruntime", "onnx", "vulkan"} & set(run_python(script).split())


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"family": "vulkan"}, True),
        ({"family": "cuda"}, False),
        ({"family": "vulkan", "compiles_on_first_run": False}, False),
        ({"family": "cuda", "compiles_on_first_run": True}, True),
    ],
)
def test_compiles_on_first_run_defaults_by_family(fields, expected):
    assert Backend("plugin", "plugin:create", **fields).compiles_on_first_run is expected


def test_backend_with_device_index_keeps_switches():
    (backend,) = select_backends("torch-cuda:1", BUILT_IN_BACKENDS)
    assert backend.options["index"] == 1
    assert backend.switches["NVIDIA_TF32_OVERRIDE"] == "0"
