"""The environment variables that disable PyTorch's fast paths, by device kind. `bisect` tries each."""

SWITCHES = {
    "cpu": {"ATEN_CPU_CAPABILITY": "default", "ONEDNN_MAX_CPU_ISA": "SSE41", "OMP_NUM_THREADS": "1"},
    "cuda": {"NVIDIA_TF32_OVERRIDE": "0", "DISABLE_ADDMM_CUDA_LT": "1", "CUDA_LAUNCH_BLOCKING": "1"},
    "rocm": {"DISABLE_ADDMM_CUDA_LT": "1", "MIOPEN_DEBUG_CONV_WINOGRAD": "0"},
}
