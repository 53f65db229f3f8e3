"""Compiles the hook, and formats the linker flags that add it to a static build."""

import os
import shlex
import subprocess
import sys
from pathlib import Path

from ttsconform.fixtures.errors import InputError

HOOK_SOURCE_PATH = Path(__file__).with_name("hook.c")
WRAPPED_FUNCTIONS = (
    "ggml_backend_graph_compute",
    "ggml_backend_graph_compute_async",
    "ggml_backend_sched_graph_compute",
    "ggml_backend_sched_graph_compute_async",
    "ggml_backend_reg_get_proc_address",
)


def compile_hook(output_directory: Path) -> Path:
    """Compile the hook as a shared library in `output_directory`, and return its path."""
    if sys.platform != "linux":
        raise InputError("recording a ggml program needs Linux; `run --golden` replays it on any system")
    library_path = output_directory / "hook.so"
    compiler = shlex.split(os.environ.get("CC", "cc"))
    try:
        argv = [*compiler, "-shared", "-fPIC", str(HOOK_SOURCE_PATH), "-o", str(library_path), "-ldl"]
        subprocess.run(argv, check=True)
    except (OSError, subprocess.CalledProcessError) as error:
        raise InputError(f"cannot compile the hook; set CC to a C compiler: {error}") from None
    return library_path


def format_static_link_flags() -> str:
    """Return the flags that link the hook into a program with a static ggml. They precede its libraries."""
    wrap_flag = ",".join(["-Wl", *(f"--wrap={name}" for name in WRAPPED_FUNCTIONS)])
    return shlex.join(["-DTTSCONFORM_STATIC", "-xc", str(HOOK_SOURCE_PATH), "-xnone", wrap_flag])
