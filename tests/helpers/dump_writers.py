"""An engine that loads the files of `record --export`, and dumps tensors in the formats of real engines."""

import json
import struct

import gguf
import numpy as np
import safetensors.numpy


def run_stage(export_directory, stem, faults=(), inputs=(), round_weight=np.asarray, round_output=np.asarray):
    """Run the exported stage `stem` in PyTorch, and return every node's output by name.

    `faults` maps a node's name to a function that changes its output before later nodes read it.
    `inputs` replaces exported inputs.
    """
    import torch

    from ttsconform.fixtures.torch_ops import TORCH_OPS

    graph = json.loads((export_directory / f"{stem}.graph.json").read_bytes())
    weights = safetensors.numpy.load_file(export_directory / "weights.safetensors")
    values = {name: round_weight(weights[name]) for name in graph["weights"]}
    values |= safetensors.numpy.load_file(export_directory / f"{stem}.inputs.safetensors")
    values |= dict(inputs)
    for node in graph["nodes"]:
        tensors = [torch.tensor(values[name]) for name in node["inputs"]]
        output = round_output(TORCH_OPS[node["op"]](*tensors, **node.get("attrs", {})).numpy())
        inject_fault = dict(faults).get(node["output"], np.asarray)
        values[node["output"]] = inject_fault(output)
    return {node["output"]: values[node["output"]] for node in graph["nodes"]}


def write_npy(directory, tensors):
    """Write one .npy file for each tensor."""
    for name, values in tensors.items():
        np.save(directory / f"{name}.npy", values)


def write_npz(directory, tensors):
    """Write all tensors to all.npz."""
    np.savez_compressed(directory / "all.npz", **tensors)


def write_safetensors(directory, tensors):
    """Write all tensors to all.safetensors."""
    contiguous_tensors = {name: np.ascontiguousarray(values) for name, values in tensors.items()}
    safetensors.numpy.save_file(contiguous_tensors, directory / "all.safetensors")


def write_gguf(directory, tensors):
    """Write all tensors to all.gguf, as CrispASR does."""
    writer = gguf.GGUFWriter(directory / "all.gguf", "crispasr.reference")
    writer.add_array("crispasr.ref.ids", [1, 2, 3])
    for name, values in tensors.items():
        writer.add_tensor(name, np.ascontiguousarray(values))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def write_bin_with_header(directory, tensors):
    """Write .bin files that start with their rank and sizes, as qwentts.cpp does."""
    for name, values in tensors.items():
        header = struct.pack(f"<{1 + values.ndim}i", values.ndim, *values.shape)
        (directory / f"{name}.bin").write_bytes(header + values.astype("<f4").tobytes())


def write_headerless(directory, tensors):
    """Write .f32 files that hold only the values."""
    for name, values in tensors.items():
        (directory / f"{name}.f32").write_bytes(values.astype("<f4").tobytes())


def write_bin_with_manifest(directory, tensors):
    """Write headerless files and a manifest.tsv, as the trace of qwen3-tts.cpp does."""
    rows = ["name\tdtype\tcount\tshape"]
    for name, values in tensors.items():
        dtype_name = f"{values.dtype.kind}32"
        file_name = f"{name}.{dtype_name}.bin"
        (directory / file_name).write_bytes(values.astype(f"<{values.dtype.kind}4").tobytes())
        rows.append(f"{file_name}\t{dtype_name}\t{values.size}\t{'x'.join(map(str, values.shape))}")
    (directory / "manifest.tsv").write_text("\n".join(rows) + "\n")


def write_bin_with_metadata(directory, tensors):
    """Write headerless files and a det_metadata.json, as the reference script of qwen3-tts.cpp does."""
    outputs = {}
    for name, values in tensors.items():
        (directory / f"{name}.bin").write_bytes(values.tobytes())
        outputs[f"{name}.bin"] = {
            "shape": values.shape,
            "dtype": values.dtype.name,
            "size_bytes": values.nbytes,
        }
    (directory / "det_metadata.json").write_text(json.dumps({"outputs": outputs}))


WRITERS = {
    "npy": write_npy,
    "npz": write_npz,
    "safetensors": write_safetensors,
    "gguf": write_gguf,
    "bin_with_header": write_bin_with_header,
    "headerless": write_headerless,
    "bin_with_manifest": write_bin_with_manifest,
    "bin_with_metadata": write_bin_with_metadata,
}
