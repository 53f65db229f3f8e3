"""Builds the ggml programs and the GGUF model that the tests trace."""

import subprocess
from pathlib import Path

import gguf
import numpy as np
from helpers.ggml_fork import FORK_SOURCE, GGML_LIBRARY_DIRECTORY, write_fork

GGML_PREFIX = Path(GGML_LIBRARY_DIRECTORY).absolute().parent
ENGINE_SOURCE_PATH = Path(__file__).with_name("ggml_engine.c")


def build_engine(path, *link_flags):
    """Compile ggml_engine.c to `path`, and return that path."""
    library_directory = GGML_PREFIX / "lib"
    argv = ["cc", f"-I{GGML_PREFIX / 'include'}", ENGINE_SOURCE_PATH, "-o", path, *link_flags]
    argv += [f"-L{library_directory}", f"-Wl,-rpath,{library_directory}", "-lggml-base", "-lggml-cpu"]
    subprocess.run(argv, check=True)
    return path


def build_conditional_fork(directory, condition, fault_source):
    """Build a fork that runs `fault_source` on the last node of each graph for which `condition` holds."""
    command = write_fork(directory, fault_source)
    source = FORK_SOURCE.replace('!strcmp(ggml_op_desc(last), "LEAKY_RELU")', condition)
    (directory / "fork.c").write_text(source.replace("FAULT }", f"{fault_source} }}"))
    subprocess.run(command, shell=True, cwd=directory, check=True)
    return directory


def write_llama_model(path):
    """Write a one-layer Llama with seeded Q4_0 weights, which llama.cpp's CPU backend would repack."""
    width = 64
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_context_length(64)
    writer.add_embedding_length(width)
    writer.add_feed_forward_length(width)
    writer.add_block_count(1)
    writer.add_head_count(2)
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_vocab_size(width)
    writer.add_tokenizer_model("no_vocab")
    generator = np.random.default_rng(0)
    for name in ("output_norm", "blk.0.attn_norm", "blk.0.ffn_norm"):
        writer.add_tensor(f"{name}.weight", generator.normal(1, 0.1, width).astype(np.float32))
    layer_names = ("attn_q", "attn_k", "attn_v", "attn_output", "ffn_gate", "ffn_up", "ffn_down")
    for name in ("token_embd", *(f"blk.0.{name}" for name in layer_names)):
        weight_type = gguf.GGMLQuantizationType.Q4_0
        blocks = gguf.quantize(generator.normal(0, 0.1, (width, width)), weight_type)
        writer.add_tensor(f"{name}.weight", blocks, raw_dtype=weight_type)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path
