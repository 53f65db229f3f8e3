"""`ttsconform compare`: name the first tensor of an engine that diverges from the reference."""

import argparse
import shlex
from collections.abc import Collection, Iterator, Mapping, Sequence
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory

from ttsconform.fixtures.errors import InputError
from ttsconform.fixtures.ops.graph import Graph
from ttsconform.golden.store import Golden
from ttsconform.suites.api import RunConfig, RunOptions
from ttsconform.suites.results.formatting import format_failure
from ttsconform.suites.results.schema import BackendInfo, Result, Run
from ttsconform.suites.results.writer import ResultsWriter
from ttsconform.tools.compare.dump_reader import read_dump
from ttsconform.tools.compare.name_mapping import (
    SHIPPED_MAPS,
    DumpMapping,
    format_suggestion,
    get_input_names,
    map_dump_names,
)
from ttsconform.tools.compare.options import CompareOptions, add_compare_options, read_compare_options
from ttsconform.tools.compare.stage_comparison import PREFILL_STAGE, StageComparator, group_stage_recordings
from ttsconform.tools.publishing import add_output_options, print_escaped, print_run_status, publish_run

MAX_LINES_PER_VERDICT = 20
UNMATCHED_STAGE = "unmatched"  # the stage of a result for a dumped tensor that has no mapping


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the command's arguments to `parser`."""
    add_compare_options(parser)
    parser.add_argument("--list", action="store_true", help="print the golden's tensor names and shapes")
    add_output_options(parser, "the dump's or the program's name")


def main(arguments: argparse.Namespace) -> int:
    """Run the command and return its exit status."""
    options = read_compare_options(arguments)
    if arguments.program:
        return _compare_program(arguments, options)
    if arguments.list:
        _print_tensor_names(options)
        return 0
    if not options.dump_path:
        raise InputError("DUMP is required: the directory or file that the engine wrote")
    backend = BackendInfo(
        name=options.backend_name or options.dump_path.resolve().name,
        required=True,
        device="a dump",
        precision=str(options.precision),
    )
    replay_command = shlex.join(["ttsconform", "compare", *arguments.argv])
    with publish_run(options.output_directory, backend) as writer:
        _compare_dump(options.dump_path, options, backend, writer, replay_command)
    _print_results(writer.run.results)
    return print_run_status(writer.run, options.output_directory)


def _compare_program(arguments: argparse.Namespace, options: CompareOptions) -> int:
    if not find_spec("torch"):
        raise InputError("`compare -- COMMAND` runs the reference: install ttsconform with the extra `torch`")
    from ttsconform.tools.compare.program_comparison import compare_program  # imports torch

    replay_command = shlex.join(["ttsconform", "compare", *arguments.argv, "--", *arguments.program])
    return compare_program(arguments.program, options, replay_command)


def _compare_dump(
    dump_path: Path, options: CompareOptions, backend: BackendInfo, writer: ResultsWriter, replay_command: str
) -> None:
    """Write a result for each tensor in `dump_path`. If none is mapped, mark `backend` as unavailable."""
    run = writer.run
    dump = read_dump(dump_path)
    config = _create_run_config(options)
    (golden,) = config.goldens
    graphs = _get_stage_graphs(golden, options.stage_names)
    run.goldens = config.describe_goldens()
    dump_mapping = map_dump_names(dump, graphs, options.map_name, options.stage_names or graphs)
    for name in options.given_names:
        if not any(name in mappings for mappings in dump_mapping.stages.values()):
            raise InputError(f"--given {name}: no tensor of the dump is mapped to that name")
    if dump_mapping.map_name:
        print_escaped(f"Map: {dump_mapping.map_name}")

    with TemporaryDirectory(ignore_cleanup_errors=True) as scratch_directory:
        comparator = StageComparator(
            golden=golden,
            dump=dump,
            backend_name=backend.name,
            options=options,
            scratch_directory=Path(scratch_directory),
        )
        for result in _generate_results(comparator, graphs, dump_mapping, run):
            result.replay = replay_command
            writer.add_result(result)

    checked_stages = {result.stage for result in run.results if result.accuracy}
    for stage in options.stage_names or graphs:
        if stage not in checked_stages:
            run.problems.append(
                f"{stage} was not checked: dump a tensor of it, or select the others with --stage"
            )
    if options.prefill_mode and PREFILL_STAGE not in checked_stages:
        run.problems.append(
            f"--prefill {options.prefill_mode} could not be checked: no prefill tensor was compared"
        )
    if not dump:
        backend.unavailable = "It holds no npy, npz, safetensors, gguf, bin or f32 file."
    elif not dump_mapping.stages:
        backend.unavailable = (
            f"None of its {len(dump)} tensors matched a name in the golden: see --list and --map."
        )


def _create_run_config(options: CompareOptions) -> RunConfig:
    """Return a configuration whose only golden is the one that `options` selects."""
    if options.golden_directory:
        return RunConfig(RunOptions(golden_directories=(str(options.golden_directory),)))
    return RunConfig(RunOptions(tier_name="standard", model_names=(options.model_name or "",)))


def _get_stage_graphs(golden: Golden, selected_stages: Collection[str]) -> dict[str, Graph]:
    """Return the first variant's graph for every stage. Raise InputError if a selected stage is unknown."""
    graphs = {stage: variants[0].graph for stage, variants in group_stage_recordings(golden).items()}
    if not graphs:
        raise InputError(f"the golden {golden.directory} holds no whole stage to compare with")
    if unknown_stages := set(selected_stages) - set(graphs):
        raise InputError(f"the golden has no stage {min(unknown_stages)}; it has {', '.join(graphs)}")
    return graphs


def _generate_results(
    comparator: StageComparator, graphs: Mapping[str, Graph], dump_mapping: DumpMapping, run: Run
) -> Iterator[Result]:
    """Yield the results of each stage and then of the unmapped tensors. Add other failures to `run`."""
    unmapped_names = sorted(comparator.dump.keys() - dump_mapping.used_dump_names)
    for stage, graph in graphs.items():
        missing_names = dump_mapping.missing_dump_names.get(stage, {})
        # A shipped map lists more tensors than any one run writes.
        if dump_mapping.map_name not in SHIPPED_MAPS:
            for dump_name in missing_names.values():
                suggestion = format_suggestion(dump_name, map(_get_base_name, unmapped_names))
                run.problems.append(f"the map names {dump_name}, which the dump lacks{suggestion}")
        if stage not in dump_mapping.stages:
            continue
        if missing_inputs := get_input_names(graph) & missing_names.keys():
            input_name = min(missing_inputs)
            message = f"the dump lacks {missing_names[input_name]}, which is this stage's input {input_name}"
            yield comparator.build_result(stage, "inputs", "not-run", message)
            continue
        outcome = comparator.compare_stage(stage, dump_mapping.stages[stage])
        run.problems += outcome.run_failures
        for note in outcome.notes:
            print_escaped(f"{stage}: {note}")
        yield from outcome.results
        for dump_name in missing_names.values():
            print_escaped(f"{stage}: the dump lacks {dump_name}")

    if dump_mapping.map_name:
        if unmapped_names:
            print_escaped(
                f"Not compared: {len(unmapped_names):,} dumped tensors, such as {unmapped_names[0]}"
            )
        return
    # Without a map, a name that no stage has may be a mistyped one.
    golden_names = {node.output for graph in graphs.values() for node in graph.nodes}
    unknown_names = [name for name in unmapped_names if _get_base_name(name) not in golden_names]
    for index, dump_name in enumerate(unknown_names):
        message = f"{dump_name} is not mapped to a tensor of the golden"
        if index < MAX_LINES_PER_VERDICT:
            message += format_suggestion(_get_base_name(dump_name), golden_names)
        yield comparator.build_result(UNMATCHED_STAGE, dump_name, "not-run", message)


def _get_base_name(dump_name: str) -> str:
    return dump_name.rpartition("/")[2]


def _print_tensor_names(options: CompareOptions) -> None:
    (golden,) = _create_run_config(options).goldens
    graphs = _get_stage_graphs(golden, options.stage_names)
    for stage in options.stage_names or graphs:
        graph = graphs[stage]
        producers = dict.fromkeys(graph.inputs, "input") | {node.output: node.op for node in graph.nodes}
        for name, producer in producers.items():
            print_escaped(f"{stage}/{name}  {graph.specs[name]}  {producer}")


def _print_results(results: Sequence[Result]) -> None:
    for verdict in ("pass", "not-run", "too-large", "wrong"):
        matching_results = [result for result in results if result.verdict == verdict]
        for result in matching_results[:MAX_LINES_PER_VERDICT]:
            prefix = "" if result.stage == UNMATCHED_STAGE else f"{result.stage}/{result.node_name} <- "
            print_escaped(f"{verdict:<10}{prefix}{result.message}")
        omitted_count = len(matching_results) - MAX_LINES_PER_VERDICT
        if omitted_count > 0:
            print_escaped(f"{verdict:<10}and {omitted_count:,} more")
    first_wrong = next((result for result in results if result.verdict == "wrong"), None)
    if first_wrong:
        print_escaped("")
        print_escaped(f"The first tensor to diverge is {first_wrong.stage}/{first_wrong.node_name}.")
        for line in format_failure(first_wrong).split("\n"):
            print_escaped(line)
