"""ONNX Runtime's execution providers."""

from typing import NamedTuple

CPU_PROVIDER = "CPUExecutionProvider"
CUDA_PROVIDER = "CUDAExecutionProvider"
DIRECTML_PROVIDER = "DmlExecutionProvider"
PROVIDER_NAMES = {
    "cpu": CPU_PROVIDER,
    "cuda": CUDA_PROVIDER,
    "migraphx": "MIGraphXExecutionProvider",
    "dml": DIRECTML_PROVIDER,
    # The rest run a user's own ONNX file only. Azure's provider is omitted: it computes nothing locally.
    "tensorrt": "TensorrtExecutionProvider",
    "tensorrt-rtx": "NvTensorRTRTXExecutionProvider",
    "rocm": "ROCMExecutionProvider",
    "coreml": "CoreMLExecutionProvider",
    "webgpu": "WebGpuExecutionProvider",
    "openvino": "OpenVINOExecutionProvider",
    "dnnl": "DnnlExecutionProvider",
    "xnnpack": "XnnpackExecutionProvider",
    "qnn": "QNNExecutionProvider",
    "vitisai": "VitisAIExecutionProvider",
    "cann": "CANNExecutionProvider",
    "nnapi": "NnapiExecutionProvider",
    "rknpu": "RknpuExecutionProvider",
    "vsinpu": "VSINPUExecutionProvider",
}
HOST_PROVIDERS = {PROVIDER_NAMES[kind] for kind in ("cpu", "openvino", "dnnl", "xnnpack")}
TF32_PROVIDERS = {PROVIDER_NAMES[kind] for kind in ("cuda", "tensorrt", "tensorrt-rtx")}  # on by default


class Provider(NamedTuple):
    """An execution provider on one device."""

    name: str
    device_index: int = 0

    @property
    def is_cpu(self) -> bool:
        """Whether this is the default CPU provider."""
        return self.name == CPU_PROVIDER

    @property
    def session_entry(self) -> tuple[str, dict[str, int]]:
        """The element of the `providers` list of an InferenceSession."""
        options = {"device_id": self.device_index} if self.device_index else {}
        return self.name, options

    @property
    def output_device(self) -> tuple[str, int]:
        """The device type and index to which outputs are bound."""
        if self.name == CUDA_PROVIDER:
            return "cuda", self.device_index
        if self.name == DIRECTML_PROVIDER:
            return "dml", self.device_index
        return "cpu", 0
