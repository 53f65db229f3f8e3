"""`ttsconform compare -- COMMAND`: trace a ggml engine, and check its whole generation."""

import sys
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from ttsconform.fixtures.errors import InputError
from ttsconform.fixtures.models.checkpoint import open_weights
from ttsconform.fixtures.models.qwen3_tts.config import CONFIGS, WEIGHT_FILES, read_config
from ttsconform.fixtures.models.qwen3_tts.pipeline import STAGE_ROLES
from ttsconform.fixtures.models.qwen3_tts.ranges import WEIGHT_ADJUSTMENTS
from ttsconform.fixtures.models.qwen3_tts.release import TOP_K
from ttsconform.suites.checks.traced.generation import GenerationChecker, find_prompt_tensor
from ttsconform.suites.checks.traced.graph_check import NodeCheck
from ttsconform.suites.checks.traced.tensors import TracedTensor
from ttsconform.suites.results.formatting import format_failure
from ttsconform.suites.results.schema import BackendInfo, Result
from ttsconform.tools.compare.options import CompareOptions
from ttsconform.tools.compare.program_trace import collect_trace
from ttsconform.tools.publishing import print_escaped, print_run_status, publish_run

CASE_KIND = "trace"
PROGRESS_INTERVAL = 200  # checked tensors


def compare_program(argv: Sequence[str], options: CompareOptions, replay_command: str) -> int:
    """Trace `argv`, check the stages that `options` selects, and return the exit status."""
    stage_names = options.stage_names or tuple(STAGE_ROLES)
    if unknown_stages := set(stage_names) - set(STAGE_ROLES):
        raise InputError(f"the model has no stage {min(unknown_stages)}; it has {', '.join(STAGE_ROLES)}")
    if options.model_name and options.model_name not in CONFIGS:
        raise InputError(f"--model {options.model_name}: a program is compared with {', '.join(CONFIGS)}")
    _print_progress(f"Tracing {argv[0]}")
    trace = collect_trace(argv)
    model_name = options.model_name or _detect_model(trace)
    _print_progress(f"Comparing {len(trace):,} traced tensors with {model_name}")
    checks, gaps = _check_trace(trace, model_name, stage_names, options)

    backend = BackendInfo(
        name=options.backend_name or Path(argv[0]).name,
        required=True,
        engine="ggml",
        device="a traced program",
        precision="Inferred for each node from the types and ops in the trace.",
    )
    with publish_run(options.output_directory, backend) as writer:
        for check in checks:
            writer.add_result(_build_result(check, model_name, backend.name, replay_command))
        for stage in STAGE_ROLES:
            stage_checks = [check for check in checks if check.stage == stage]
            has_failure = any(check.problem for check in stage_checks)
            if stage not in stage_names:
                print_escaped(f"{stage}: excluded by --stage")
            elif not has_failure and (stage in gaps or not stage_checks):
                reason = gaps.get(stage, "an earlier stage failed")
                writer.run.problems.append(f"{stage} was not checked in full: {reason}")
            else:
                print_escaped(f"{stage}: {_summarize_checks(stage_checks)}")
    if first_wrong := next((result for result in writer.run.results if result.verdict == "wrong"), None):
        print_escaped("")
        print_escaped(f"The first tensor to diverge is {first_wrong.stage}/{first_wrong.node_name}.")
        for line in format_failure(first_wrong).split("\n"):
            print_escaped(line)
    return print_run_status(writer.run, options.output_directory)


def _print_progress(message: str) -> None:
    print(ascii(message)[1:-1], file=sys.stderr, flush=True)


def _detect_model(trace: Sequence[TracedTensor]) -> str:
    """Return the name of the model whose talker is as wide as the traced prompt."""
    prompt_tensor = find_prompt_tensor(trace)
    for model_name, config in CONFIGS.items():
        if prompt_tensor and prompt_tensor.shape[-1] == config.talker.hidden_size:
            return model_name
    raise InputError(f"the trace shows no talker of {', '.join(CONFIGS)}: name the model with --model")


def _check_trace(
    trace: Sequence[TracedTensor], model_name: str, stage_names: Sequence[str], options: CompareOptions
) -> tuple[list[NodeCheck], dict[str, str]]:
    """Return the checks of `stage_names` in pipeline order, and why any of them is incomplete."""
    checks: list[NodeCheck] = []

    def add_check(check: NodeCheck) -> None:
        if check.stage in stage_names:
            checks.append(check)
            if len(checks) % PROGRESS_INTERVAL == 0:
                _print_progress(f"{len(checks):,} tensors checked, at {check.name}")

    checker = GenerationChecker(
        trace=trace,
        config=read_config(model_name, options.checkpoint) if options.checkpoint else CONFIGS[model_name],
        weights=open_weights(options.checkpoint, WEIGHT_FILES, WEIGHT_ADJUSTMENTS[model_name]),
        top_k=options.top_k or TOP_K,
        report=add_check,
    )
    with np.errstate(all="ignore"):  # a trace may hold any value
        gaps = checker.check_stages(stage_names)
        print_escaped(f"{model_name}, {len(checker.codes)} frames")
    return sorted(checks, key=lambda check: list(STAGE_ROLES).index(check.stage)), gaps


def _build_result(check: NodeCheck, model_name: str, backend_name: str, replay_command: str) -> Result:
    weight_type = check.weight_type or "f32"
    return Result(
        id="/".join((model_name, check.stage, check.op, check.name, CASE_KIND, weight_type)),
        backend=backend_name,
        model=model_name,
        stage=check.stage,
        op=check.op,
        verdict="wrong" if check.problem else "pass",
        kind=CASE_KIND,
        weight_type=weight_type,
        node_name=check.name,
        contract=str(check.contract or ""),
        message=check.problem,
        diagnosis=check.diagnosis,
        accuracy=check.accuracy,
        replay=replay_command,
    )


def _summarize_checks(checks: Sequence[NodeCheck]) -> str:
    """Describe a stage's outcome, the types of its weights, and the ops that are computed below f32."""
    wrong_names = [check.name for check in checks if check.problem]
    outcome = f"wrong at {wrong_names[0]}" if wrong_names else f"all {len(checks):,} tensors match"
    type_counts = Counter(check.weight_type for check in checks if check.weight_type)
    parts = [outcome]
    if type_counts:
        parts.append("weights: " + ", ".join(f"{count} {name}" for name, count in type_counts.most_common()))
    reduced_ops = {
        f"{check.op} in {'int8' if check.contract.int8_block else check.contract.operand}"
        for check in checks
        if check.contract and check.contract.operand != "f32"
    }
    parts.append(", ".join(sorted(reduced_ops)) or "all in f32")
    return "; ".join(parts)
