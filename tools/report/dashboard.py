"""Renders the dashboard: one HTML file with its styles, scripts and data inlined."""

import base64
import gzip
import hashlib
from collections.abc import Sequence
from importlib.resources import files
from typing import Any
from urllib.parse import quote

import msgspec

from ttsconform.suites.results.file_names import RESULTS_FILE_NAME
from ttsconform.suites.results.schema import Result
from ttsconform.tools.report.cards import BackendCard
from ttsconform.tools.report.classification import STATUS_ICONS, ResultClassifier
from ttsconform.tools.report.formatting import describe_result
from ttsconform.tools.report.matrix import MatrixRow, build_matrix_rows
from ttsconform.tools.report.overview import Overview
from ttsconform.tools.report.templating import create_environment

# Concatenated in this order into one module, so they share a scope.
SCRIPT_NAMES = ("dom.js", "times.js", "charts.js", "audio.js", "matrix.js", "stages.js", "case.js", "main.js")
# The page's total for each large field, spent on the most severe results first.
FIELD_BUDGET_BYTES = {"audio": 4_000_000, "map": 2_000_000, "output": 1_000_000}
MAX_OUTPUT_LENGTH = 8_000  # characters from the end of a worker's output


def render_dashboard(overview: Overview) -> str:
    """Render `overview` as HTML."""
    static_directory = files("ttsconform.tools.report") / "static"
    script = "\n".join((static_directory / name).read_text(encoding="utf-8") for name in SCRIPT_NAMES)
    cards = overview.active_cards
    classifier = ResultClassifier(card.backend for card in cards)
    rows = build_matrix_rows(cards, classifier)
    data = msgspec.json.encode(_build_page_data(cards, rows, classifier))
    environment = create_environment()
    environment.filters["build_case_url"] = _build_case_url
    return environment.get_template("page.html").render(
        overview=overview,
        rows=rows,
        verdicts=dict.fromkeys(result.verdict for row in rows for result in row.results),
        style=(static_directory / "page.css").read_text(encoding="utf-8"),
        script=script,
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
        data=base64.b64encode(gzip.compress(data, compresslevel=4, mtime=0)).decode(),
    )


def _build_case_url(result: Result) -> str:
    return f"#case={quote(result.id)}&on={quote(result.backend)}"


def _build_page_data(
    cards: Sequence[BackendCard], rows: Sequence[MatrixRow], classifier: ResultClassifier
) -> dict[str, object]:
    """Build the object that the scripts read. Backends and results keep the keys of the results file."""
    backends = [
        {
            **msgspec.to_builtins(card.backend),
            "job": card.run.job,
            "trainedModels": [golden.model for golden in card.run.goldens if golden.weights == "trained"],
        }
        for card in cards
    ]
    trained_models = {model for backend in backends for model in backend["trainedModels"]}

    def get_priority(result: Result) -> tuple[int, ...]:
        has_playable_audio = result.audio is not None and result.model in trained_models
        return (*classifier.get_severity_key(result), not has_playable_audio)

    indexed_results = [(row_index, result) for row_index, row in enumerate(rows) for result in row.results]
    indexed_results.sort(key=lambda item: get_priority(item[1]))
    serializer = _ResultSerializer(classifier)
    results = [serializer.serialize_result(result, row_index) for row_index, result in indexed_results]
    return {
        "statusIcons": STATUS_ICONS,
        "resultsFileName": RESULTS_FILE_NAME,
        "backends": backends,
        "results": results,
        "clips": list(serializer.clip_indices),
    }


class _ResultSerializer:
    """Converts results to page data, omitting a large field that does not fit its remaining budget."""

    def __init__(self, classifier: ResultClassifier) -> None:
        self.clip_indices: dict[str, int] = {}  # stores once the reference clip that all backends share
        self._classifier = classifier
        self._remaining_bytes = dict(FIELD_BUDGET_BYTES)

    def serialize_result(self, result: Result, row_index: int) -> dict[str, Any]:
        """Return the page's entry for `result`, which is in row `row_index` of the matrix."""
        entry: dict[str, Any] = msgspec.to_builtins(result)
        entry |= {
            "rowIndex": row_index,
            "category": self._classifier.get_status_category(result),
            "description": describe_result(result),
            "omittedFields": [],
            "output": result.output[-MAX_OUTPUT_LENGTH:],
        }
        self._apply_budget(entry, "output", len(entry["output"]))
        if result.accuracy and result.accuracy.map:
            entry["map"] = entry["accuracy"].pop("map")
            self._apply_budget(entry, "map", len(msgspec.json.encode(entry["map"])))
        if result.audio:
            clips = {"reference": result.audio.reference, "backend": result.audio.backend}
            new_bytes = sum(len(clip) for clip in clips.values() if clip not in self.clip_indices)
            if self._apply_budget(entry, "audio", new_bytes):
                for name, clip in clips.items():
                    entry["audio"][name] = self.clip_indices.setdefault(clip, len(self.clip_indices))
        return entry

    def _apply_budget(self, entry: dict[str, Any], field: str, size_bytes: int) -> bool:
        """Charge `size_bytes` to the budget of `field`, or clear the field. Return whether it was kept."""
        if size_bytes > self._remaining_bytes[field]:
            entry[field] = None
            entry["omittedFields"].append(field)
            return False
        self._remaining_bytes[field] -= size_bytes
        return True
