"""Statistics of a teacher-forced run: agreement with the oracle's tokens, and the drift of the logits."""

from collections.abc import Sequence

import numpy as np

from ttsconform.fixtures.ops.encoding import Array
from ttsconform.suites.checks.tolerance import compute_relative_error
from ttsconform.suites.execution.scenario_session import Outputs, ScenarioSession

MAX_DRIFT_POINT_COUNT = 12


def report_token_agreement(
    session: ScenarioSession, row_unit: str, actual_runs: Sequence[Outputs], expected_runs: Sequence[Outputs]
) -> None:
    """Set the session's pass message and error chart from the logits of consecutive runs.

    `row_unit` names what one row of logits is, such as "frame". This only reports: the tolerance check
    determines the verdict.
    """
    output_names = [name for name, kind in session.case.output_kinds.items() if kind == "logits"]
    if not output_names:
        return
    actual_logits = _concatenate_runs(actual_runs, output_names)
    expected_logits = _concatenate_runs(expected_runs, output_names)
    is_same_token = _select_tokens(actual_logits) == _select_tokens(expected_logits)

    actual = np.hstack(actual_logits)
    expected = np.hstack(expected_logits)
    row_count = len(expected)
    row_spans = np.array_split(np.arange(row_count), min(MAX_DRIFT_POINT_COUNT, row_count))
    session.layer_errors = [
        (f"{row_unit} {span[0]}", compute_relative_error(actual[span], expected[span])) for span in row_spans
    ]
    _, first_error = session.layer_errors[0]
    _, last_error = session.layer_errors[-1]
    session.pass_message = (
        f"{is_same_token.sum():,} of {is_same_token.size:,} tokens match the oracle's; the logits' relative "
        f"error is {first_error:.2g} at the start and {last_error:.2g} at the end"
    )


def _concatenate_runs(runs: Sequence[Outputs], output_names: Sequence[str]) -> list[Array]:
    return [np.concatenate([outputs[name] for outputs in runs]) for name in output_names]


def _select_tokens(logits_by_output: Sequence[Array]) -> Array:
    return np.array([logits.argmax(axis=1) for logits in logits_by_output])
