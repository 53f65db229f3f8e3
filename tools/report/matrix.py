"""The dashboard's matrix: a row for each op and whole stage, and a column for each backend."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from ttsconform.suites.results.run_status import group_by_backend
from ttsconform.suites.results.schema import Result
from ttsconform.tools.report.cards import BackendCard
from ttsconform.tools.report.classification import ResultClassifier, StatusCategory


@dataclass(frozen=True)
class MatrixCell:
    """The results of one row on one backend."""

    worst_result: Result
    category: StatusCategory  # of `worst_result`
    matching_count: int  # results with the verdict and the category of `worst_result`
    total_count: int


@dataclass(frozen=True)
class MatrixRow:
    """The results of one op of a stage, or of the whole stage if `op` is None."""

    model: str
    stage: str
    op: str | None
    cells: list[MatrixCell | None]  # None where the backend has no such case
    results: list[Result]  # most severe first


def build_matrix_rows(cards: Sequence[BackendCard], classifier: ResultClassifier) -> list[MatrixRow]:
    """Build the rows, with a cell for each of `cards`.

    Failures come first. Then come the models with the most stages, with each whole stage above its ops.
    """
    stages: dict[tuple[str, str], dict[str | None, list[Result]]] = defaultdict(lambda: defaultdict(list))
    for card in cards:
        for result in card.run.results:
            stages[result.model, result.stage][result.op].append(result)
    stage_counts = Counter(model for model, _ in stages)
    rows = []
    for model, stage in sorted(stages, key=lambda key: (-stage_counts[key[0]], key[0])):
        results_by_op = stages[model, stage]
        for op in sorted(results_by_op, key=lambda op: op or ""):
            results = sorted(results_by_op[op], key=classifier.get_severity_key)
            results_by_backend = group_by_backend(results)
            cells = [_build_cell(results_by_backend.get(card.name, []), classifier) for card in cards]
            rows.append(MatrixRow(model, stage, op, cells, results))
    return sorted(rows, key=lambda row: _get_row_sort_key(row, classifier))


def _build_cell(results: Sequence[Result], classifier: ResultClassifier) -> MatrixCell | None:
    if not results:
        return None
    worst_result = results[0]
    category = classifier.get_status_category(worst_result)
    matching_count = sum(
        result.verdict == worst_result.verdict and classifier.get_status_category(result) == category
        for result in results
    )
    return MatrixCell(worst_result, category, matching_count, total_count=len(results))


def _get_row_sort_key(row: MatrixRow, classifier: ResultClassifier) -> tuple[int, ...]:
    """Order rows with a failure, expected or not, by severity. All other rows tie, and keep their order."""
    worst_result = row.results[0]
    if classifier.get_status_category(worst_result) in ("fail", "known"):
        return (0, *classifier.get_severity_key(worst_result))
    return (1,)
