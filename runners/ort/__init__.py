"""The ONNX Runtime runner, on one execution provider. Importing this package does not import the engine."""

import os
import sys
from importlib.util import find_spec

from ttsconform.runners.ort.providers import PROVIDER_NAMES
from ttsconform.runners.protocol import Runner

LATEST_SUPPORTED_PYTHON = (3, 14)

# The engine reads this when it loads, and every module that imports it is in this package.
# Its telemetry stores a device id and an event queue in the user's cache.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"


def create(kind: str, advice: str = "", index: int = 0) -> Runner:
    """Create a runner on device `index` of the provider `kind`, a key of PROVIDER_NAMES.

    Raises Unavailable, with `advice` in its message if the installed build lacks that provider.
    """
    from ttsconform.runners.ort.runner import start_provider

    return start_provider(kind, advice, index)


def list_provider_kinds() -> list[str]:
    """Return the kind of each provider of the installed build. This imports the engine."""
    import onnxruntime

    available_names = onnxruntime.get_available_providers()
    return [kind for kind, name in PROVIDER_NAMES.items() if name in available_names]


def describe_missing_build() -> str:
    """Return a message if ONNX Runtime is absent and has no build for this Python version, or else ""."""
    version = sys.version_info[:2]
    if version <= LATEST_SUPPORTED_PYTHON or find_spec("onnxruntime"):
        return ""
    current = ".".join(map(str, version))
    supported = ".".join(map(str, LATEST_SUPPORTED_PYTHON))
    return f"ONNX Runtime has no build for Python {current}. Use Python {supported} to test it."
