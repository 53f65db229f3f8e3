"""The environment variables that disable ggml's fast paths, by backend kind. `bisect` tries each."""

CUDA_AND_HIP_SWITCHES = {
    "GGML_CUDA_DISABLE_FUSION": "1",
    "GGML_CUDA_DISABLE_GRAPHS": "1",
    "GGML_CUDA_CUBLAS_COMPUTE_TYPE": "f32",
}
VULKAN_FEATURES = (
    "FUSION",
    "MULTI_ADD",
    "GRAPH_OPTIMIZE",
    "ASYNC",
    "COOPMAT2",
    "COOPMAT",
    "F16",
    "BFLOAT16",
    "INTEGER_DOT_PRODUCT",
    "MMVQ",
)
METAL_FEATURES = ("FUSION", "GRAPH_OPTIMIZE", "CONCURRENCY", "TENSOR", "BF16")
SYCL_FEATURES = ("FUSION", "OPT", "DNN", "ESIMD")

SWITCHES = {
    "cpu": {"GGML_CPU_DISABLE_FUSION": "1", "OMP_NUM_THREADS": "1"},
    "cuda": CUDA_AND_HIP_SWITCHES | {"GGML_CUDA_PDL": "0", "NVIDIA_TF32_OVERRIDE": "0"},
    "hip": CUDA_AND_HIP_SWITCHES,
    "vulkan": {f"GGML_VK_DISABLE_{feature}": "1" for feature in VULKAN_FEATURES},
    "metal": {f"GGML_METAL_{feature}_DISABLE": "1" for feature in METAL_FEATURES},
    "sycl": {f"GGML_SYCL_ENABLE_{feature}": "0" for feature in SYCL_FEATURES},
}
