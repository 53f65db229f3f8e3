"""A fork of the ggml build in TTSCONFORM_GGML_LIB, with a fault injected after its leaky ReLU."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from ttsconform.runners.ggml.libraries import find_libraries

GGML_LIBRARY_DIRECTORY = os.environ.get("TTSCONFORM_GGML_LIB", "")
FORK_CASE_ID = "piper/vocoder/leaky_relu/dec.resblocks.6.convs.0.act/length-262147"
# FAULT is replaced by C statements, which can modify the `n` output values in `y`.
FORK_SOURCE = """
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdlib.h>
#include <string.h>
void *ggml_graph_node(void *, int);
float *ggml_get_data(void *);
long ggml_nelements(void *);
const char *ggml_op_desc(void *);

int ggml_backend_graph_compute(void *backend, void *graph) {
    int status = ((int (*)(void *, void *))dlsym(RTLD_NEXT, __func__))(backend, graph);
    void *last = ggml_graph_node(graph, -1);
    float *y = ggml_get_data(last);
    long n = ggml_nelements(last);
    if (!strcmp(ggml_op_desc(last), "LEAKY_RELU")) { FAULT }
    return status;
}
"""
ZERO_TAIL_FAULT = "if (n > 40) memset(y + n - n % 8, 0, n % 8 * sizeof *y);"
OUT_OF_BOUNDS_FAULT = "memset(y + n, 0, 64 * sizeof *y);"
# Like ggml's Metal backend, this aborts at exit if a buffer is still allocated.
LEAK_CHECK_SOURCE = """
static void *weights, *allocator;
#define NEXT ((void *(*)(void *, void *))dlsym(RTLD_NEXT, __func__))
void *ggml_backend_alloc_ctx_tensors(void *context, void *backend) {
    return weights = NEXT(context, backend);
}
void *ggml_gallocr_new(void *type) { return allocator = NEXT(type, 0); }
void ggml_backend_buffer_free(void *buffer) { if (buffer == weights) weights = 0; NEXT(buffer, 0); }
void ggml_gallocr_free(void *freed) { if (freed == allocator) allocator = 0; NEXT(freed, 0); }
__attribute__((destructor)) static void check_leaks(void) { if (weights || allocator) abort(); }
"""

requires_ggml_build = pytest.mark.skipif(
    not GGML_LIBRARY_DIRECTORY, reason="set TTSCONFORM_GGML_LIB to a ggml build with Vulkan"
)
requires_compiler = pytest.mark.skipif(
    sys.platform != "linux" or not shutil.which("cc"), reason="needs Linux and a C compiler"
)


def write_fork(directory, fault_source, extra_source=""):
    """Write the fork's source into `directory`, and return the shell command that builds it there."""
    libraries = find_libraries(Path(GGML_LIBRARY_DIRECTORY))
    base_path = libraries["base"][0]
    cpu_path = libraries["cpu"][0]
    directory.mkdir(exist_ok=True)
    (directory / "fork.c").write_text(FORK_SOURCE.replace("FAULT", fault_source) + extra_source)
    link_flags = f"-Wl,--no-as-needed {base_path} -Wl,-rpath,{base_path.parent}"
    return f"ln -sf {cpu_path} libggml-cpu.so && cc -shared -fPIC fork.c -o libggml-base.so {link_flags}"


def build_fork(directory, fault_source, extra_source=""):
    """Build the fork in `directory`, and return that directory."""
    subprocess.run(write_fork(directory, fault_source, extra_source), shell=True, cwd=directory, check=True)
    return directory
