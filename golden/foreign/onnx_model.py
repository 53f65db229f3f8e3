"""Records an ONNX model: the file and its inputs as a native graph, and portable cases of its nodes."""

from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from ttsconform.fixtures.errors import InputError
from ttsconform.fixtures.native.onnx.model import (
    FEED_FILE_PATTERN,
    MODEL_FILE_NAME,
    ORIGINAL_FILE_NAME,
    STAGE_NAME,
    Feed,
    OnnxModel,
    read_model,
    write_feed,
)
from ttsconform.fixtures.native.onnx.nodes import RANDOM_OPS
from ttsconform.fixtures.native.onnx.segments import Segment, walk_calls
from ttsconform.fixtures.native.onnx.work import compute_work
from ttsconform.fixtures.ops.encoding import Array
from ttsconform.golden.files import MANIFEST_FILE_NAME, read_manifest, write_manifest
from ttsconform.golden.foreign.call_collector import CallCollector, sanitize_model_name
from ttsconform.golden.foreign.canonical_calls import UnsupportedCallError
from ttsconform.golden.foreign.onnx_feeds import convert_feed
from ttsconform.golden.foreign.onnx_import import import_model
from ttsconform.golden.foreign.onnx_nodes import translate_onnx_call
from ttsconform.golden.format import Manifest, NativeRecording
from ttsconform.golden.recording.native_manifest import DEFAULT_SAMPLE_RATE, write_native_manifest
from ttsconform.golden.recording.staging import create_staging_directory

type NamedInputs = Mapping[str, Any]  # arrays or nested lists


def record_onnx(
    path: Path,
    inputs: NamedInputs | Sequence[NamedInputs],
    output_directory: Path,
    name: str = "",
    *,
    original_path: Path | None = None,
    sample_rate: int = DEFAULT_SAMPLE_RATE,
    has_portable_cases: bool = True,
    replaces_other_model: bool = True,
) -> str:
    """Write the model at `path` and one or several sets of `inputs` as a golden, and return a summary.

    `name` is the model name in case ids, by default the file's stem. `original_path` is the model that
    this one was converted from. `has_portable_cases` runs the first inputs in ONNX Runtime.
    """
    model_name = sanitize_model_name(name or path.stem)
    input_sets = [inputs] if isinstance(inputs, Mapping) else inputs
    with create_staging_directory(output_directory) as directory:
        import_model(path, directory / MODEL_FILE_NAME)
        model = read_model(directory / MODEL_FILE_NAME)
        feeds = [convert_feed(model.proto, named_inputs) for named_inputs in input_sets]
        for index, feed in enumerate(feeds):
            write_feed(directory / FEED_FILE_PATTERN.format(index=index), feed)
        if original_path:
            import_model(original_path, directory / ORIGINAL_FILE_NAME)
            _check_same_interface(model, read_model(directory / ORIGINAL_FILE_NAME), original_path)
        recording = NativeRecording("onnx", {STAGE_NAME: len(model.nodes)})
        write_native_manifest(directory, model_name, recording, sample_rate)
        manifest = read_manifest(directory)
        if not replaces_other_model:
            _refuse_other_model(output_directory, manifest)
        summary = f"{model_name}: {len(model.nodes):,} nodes, {len(feeds)} set(s) of inputs."
        if has_portable_cases:
            summary += f"\n{_add_portable_cases(model, feeds[0], manifest)}"
    return summary


def _check_same_interface(model: OnnxModel, original: OnnxModel, original_path: Path) -> None:
    interfaces = [
        ({value.name for value in each.proto.graph.input} - each.constants.keys(), len(each.output_names))
        for each in (model, original)
    ]
    if interfaces[0] != interfaces[1]:
        raise InputError(
            f"{original_path} has other inputs or outputs than the model that it is compared with"
        )


def _refuse_other_model(output_directory: Path, manifest: Manifest) -> None:
    if not (output_directory / MANIFEST_FILE_NAME).exists():
        return
    try:
        old_hashes = read_manifest(output_directory).files
    except ValueError:
        old_hashes = {}
    model_file_names = [name for name in manifest.files if Path(name).stem == Path(MODEL_FILE_NAME).stem]
    if any(old_hashes.get(name) != manifest.files[name] for name in model_file_names):
        raise InputError(f"{output_directory} holds the golden of another model: name a directory with --out")


def _add_portable_cases(model: OnnxModel, feed: Feed, manifest: Manifest) -> str:
    """Add the nodes that map to an op schema to the golden, and return a summary of them."""
    collector = CallCollector()
    constant_names = model.constants.keys() - feed.keys()
    try:
        for call, outputs in walk_calls(model, feed, partial(_run_segment, model)):
            if call.values.keys() <= constant_names and call.op not in RANDOM_OPS:
                constant_names.update(call.node.output)  # engines fold constants at load time
                continue
            flops = compute_work(call, outputs).flops
            try:
                canonical_call = translate_onnx_call(call, outputs[0], constant_names)
            except UnsupportedCallError:
                continue
            collector.add_call(call.op, flops, call.node.name, canonical_call, outputs[0])
    except _SegmentError as error:
        return f"There are no portable cases, because ONNX Runtime's CPU provider cannot run it: {error}"
    call_count = collector.coverage.covered.call_counts.total()
    if not call_count:
        return "No node maps to a portable case."
    directory = model.data_directory
    collector.write_golden(manifest.model, directory)
    portable = read_manifest(directory)
    files = manifest.files | portable.files
    write_manifest(
        directory,
        replace(manifest, files=files, recordings=portable.recordings, templates=portable.templates),
    )
    return f"{len(portable.recordings)} portable op cases stand for {call_count:,} of the nodes."


class _SegmentError(Exception):
    """ONNX Runtime failed. The native cases report the node."""


def _run_segment(model: OnnxModel, segment: Segment) -> dict[str, Array]:
    try:
        from ttsconform.runners.ort.native import run_unoptimized  # imports the engine

        return run_unoptimized(segment.proto.SerializeToString(), str(model.data_directory), segment.feed)
    except Exception as error:  # ONNX Runtime's exceptions share no base class
        raise _SegmentError(str(error)) from error
