"""Format `report.md`, the text of an upstream bug report."""

from ttsconform.suites.cases.workload import format_shapes
from ttsconform.suites.results.schema import BackendInfo, Result
from ttsconform.tools.repro.shrinking import Failure

TITLE_PHRASES = {
    "wrong": "gives wrong values",
    "crash": "crashes",
    "hang": "hangs",
    "device-lost": "loses the device",
    "slow": "is too slow",
    "would-hang": "would exceed the GPU watchdog timeout",
}


def format_report(
    backend: BackendInfo,
    original: Result,
    failure: Failure,
    *,
    script_output: str,
    is_standalone: bool,
    takes_build_directory: bool,
) -> str:
    """Return the Markdown report for `failure`, which was shrunk from the result `original`.

    `is_standalone` is whether the script runs without ttsconform, and `takes_build_directory` is whether
    its argument is a ggml build.
    """
    graph = failure.workload.graph
    subject = graph.nodes[0].op if len(graph.nodes) == 1 else f"the {original.stage} stage"
    fields = {
        "Engine": f"{backend.engine} {backend.version}",
        "Device": backend.device,
        "Driver": backend.driver,
        "Shapes": f"`{format_shapes(graph)}`",
        "Precision allowed": failure.result.contract,
        "Fault": failure.result.message,
        "Diagnosis": failure.result.diagnosis,
    }
    packages = "numpy" if is_standalone else "numpy, ttsconform"
    command = "python repro.py GGML_BUILD_DIRECTORY" if takes_build_directory else "python repro.py"
    sections = [
        f"# {subject} {TITLE_PHRASES[original.verdict]} on {backend.name}",
        "\n".join(f"- {label}: {text}" for label, text in fields.items() if text),
        "## To reproduce",
        f"The script needs {packages} and {backend.engine}.",
        _format_code_block(f"$ {command}\n{script_output}"),
        "## Where it was found",
        f"In the {original.stage} of {original.model}, with `{original.shapes}`: {original.message}.",
        _format_code_block(original.replay),
    ]
    return "\n\n".join(sections) + "\n"


def _format_code_block(text: str) -> str:
    return "\n".join(f"    {line}" for line in text.splitlines())
