"""The environment variables that disable ONNX Runtime's fast paths, by provider. `bisect` tries each."""

SWITCHES = {
    "cuda": {"NVIDIA_TF32_OVERRIDE": "0", "CUDA_LAUNCH_BLOCKING": "1"},
}
