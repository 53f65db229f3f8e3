"""The OpenVINO runner, for a user's own ONNX file. Importing this package does not import the engine."""

import sys

from ttsconform.runners.protocol import Runner


def create(device: str, index: int = 0) -> Runner:
    """Create a runner on OpenVINO's `device`: CPU, GPU or NPU. Raises Unavailable if it is absent."""
    # Importing openvino imports its model converter, if it can, and that sends a telemetry event.
    sys.modules["openvino.tools.ovc"] = None  # type: ignore[assignment]
    from ttsconform.runners.openvino.runner import OpenVinoRunner

    return OpenVinoRunner(f"{device}.{index}" if index else device)
