"""Bindings for ggml's C functions. All ggml objects are opaque pointers, so a fork may change its structs."""

import ctypes
from collections.abc import Callable
from ctypes import c_bool, c_char_p, c_float, c_int, c_int64, c_size_t, c_void_p
from pathlib import Path
from typing import Any

from ttsconform.runners.ggml.libraries import load_library
from ttsconform.runners.protocol import Unavailable

# The values of `enum ggml_type`. They are stable, because GGUF files store them.
GGML_TYPES = {"f32": 0, "f16": 1, "q8_0": 8, "q4_k": 12, "q6_k": 14, "i32": 26, "i64": 27, "bf16": 30}
PRECISION_F32 = 10
ROPE_NEOX = 2
USAGE_WEIGHTS = 1
STATUS_ALLOC_FAILED = -2


class InitParams(ctypes.Structure):
    """`struct ggml_init_params`."""

    _fields_ = (("mem_size", c_size_t), ("mem_buffer", c_void_p), ("no_alloc", c_bool))


# A signature consists of the type code of the result, a colon, and the type code of each argument.
C_TYPES: dict[str, Any] = {
    "": None,
    "p": c_void_p,
    "i": c_int,
    "l": c_int64,
    "z": c_size_t,
    "f": c_float,
    "b": c_bool,
    "s": c_char_p,
    "I": InitParams,
}
REQUIRED_SIGNATURES = {
    "init": "p:I",
    "free": ":p",
    "log_set": ":pp",
    "version": "s:",
    "commit": "s:",
    "tensor_overhead": "z:",
    "nbytes": "z:p",
    "op_desc": "s:p",
    "set_output": ":p",
    "graph_overhead_custom": "z:zb",
    "new_graph_custom": "p:pzb",
    "build_forward_expand": ":pp",
    "gallocr_new": "p:p",
    "gallocr_reserve": "b:pp",
    "gallocr_alloc_graph": "b:pp",
    "gallocr_free": ":p",
    "backend_reg_dev_count": "z:p",
    "backend_reg_dev_get": "p:pz",
    "backend_reg_get_proc_address": "p:ps",
    "backend_dev_description": "s:p",
    "backend_dev_memory": ":ppp",
    "backend_dev_init": "p:ps",
    "backend_get_device": "p:p",
    "backend_free": ":p",
    "backend_supports_op": "b:pp",
    "backend_get_default_buffer_type": "p:p",
    "backend_alloc_ctx_tensors": "p:pp",
    "backend_buffer_set_usage": ":pi",
    "backend_buffer_free": ":p",
    "backend_tensor_set": ":ppzz",
    "backend_tensor_get": ":ppzz",
    "backend_graph_compute": "i:pp",
    "new_tensor_4d": "p:pillll",
    "reshape_4d": "p:ppllll",
    "view_2d": "p:ppllzz",
    "view_3d": "p:pplllzzz",
    "permute": "p:ppiiii",
    "pad": "p:ppiiii",
    "cast": "p:ppi",
    "concat": "p:pppi",
    "set_rows": "p:pppp",
    "leaky_relu": "p:ppfb",
    "clamp": "p:ppff",
    "rope_ext": "p:ppppiiiffffff",
    "soft_max_ext": "p:pppff",
    "flash_attn_ext": "p:pppppfff",
    "im2col": "p:pppiiiiiibi",
    **dict.fromkeys(("conv_1d", "conv_1d_dw", "conv_transpose_1d"), "p:pppiii"),
    **dict.fromkeys(("cont", "sqr", "sin", "silu", "gelu_erf", "tanh"), "p:pp"),
    **dict.fromkeys(("scale", "norm", "rms_norm"), "p:ppf"),
    **dict.fromkeys(("add", "mul", "mul_mat", "get_rows", "swiglu_split"), "p:ppp"),
}


def bind_function(library: ctypes.CDLL, signature: str, *names: str) -> Callable[..., Any]:
    """Return the first of `names` that `library` exports, typed by `signature`, or raise Unavailable."""
    result_code, argument_codes = signature.split(":")
    for name in names:
        if hasattr(library, name):
            function = library[name]
            function.restype = C_TYPES[result_code]
            function.argtypes = [C_TYPES[code] for code in argument_codes]
            return function
    raise Unavailable(
        f"{library._name} lacks the symbol {' or '.join(names)}; ggml from August 2025 on exports it"
    )


class GgmlApi:
    """The functions of the ggml-base library at `path`, as attributes without the prefix `ggml_`."""

    def __init__(self, path: Path) -> None:
        library = load_library(path)
        for name, signature in REQUIRED_SIGNATURES.items():
            setattr(self, name, bind_function(library, signature, f"ggml_{name}"))
        for name in ("mul_mat_set_prec", "flash_attn_ext_set_prec"):
            # ggml 1.0 replaces these with one precision setter for all ops.
            setattr(self, name, bind_function(library, ":pi", f"ggml_{name}", "ggml_prec_set_acc"))
        self.has_pad_ext = hasattr(library, "ggml_pad_ext")  # `ggml_pad` pads only at the end of an axis
        if self.has_pad_ext:
            self.pad_ext = bind_function(library, "p:ppiiiiiiii", "ggml_pad_ext")
        self.has_col2im = hasattr(library, "ggml_col2im_1d")
        if self.has_col2im:
            self.col2im_1d = bind_function(library, "p:ppiii", "ggml_col2im_1d")

    def __getattr__(self, name: str) -> Callable[..., Any]:
        """Declare the type of the attributes that `__init__` sets, for the type checker."""
        raise AttributeError(name)
