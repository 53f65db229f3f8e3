"""The runner for a user's ggml build, through its C API: see docs/ggml.md.

A process can load only one build. Importing this package loads none.
"""

from ttsconform.runners.protocol import Runner, Unavailable

COMMON_MODES = ("plain-attention", "cache-view", "stock-conv1d", "unfused-snake")  # every ggml has these


def create(library: str, kind: str, index: int = 0) -> Runner:
    """Create a runner on device `index` of the backend `kind`, from the build in the directory `library`."""
    from ttsconform.runners.ggml.devices import load_build
    from ttsconform.runners.ggml.runner import GgmlRunner

    build = load_build(library)
    return GgmlRunner(build, build.open_device(kind, index))


def query_backend(library: str, kind: str) -> tuple[int, tuple[str, ...]]:
    """Return the device count and the modes of the backend `kind` in the directory `library`.

    The count is 0 if the backend does not load. Raises Unavailable if ggml-base does not: then none can run.
    """
    from ttsconform.runners.ggml.devices import load_build

    build = load_build(library)
    modes = (*COMMON_MODES, "col2im") if build.api.has_col2im else COMMON_MODES
    try:
        return build.load_backend(kind).device_count, modes
    except Unavailable:
        return 0, modes
