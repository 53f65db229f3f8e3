"""The status and the statistics of one backend of one job."""

import re
from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

from msgspec.structs import replace

from ttsconform.suites.results.coverage import describe_coverage
from ttsconform.suites.results.formatting import describe_contracts
from ttsconform.suites.results.real_time import compute_real_time_factor, select_representative_result
from ttsconform.suites.results.run_status import group_by_backend, list_run_failures
from ttsconform.suites.results.schema import BackendInfo, Result, Run
from ttsconform.tools.report.classification import ResultClassifier, StatusCategory
from ttsconform.tools.report.formatting import describe_result, format_count, join_unique
from ttsconform.tools.report.merge import (
    MISSING_JOB_MESSAGE,
    find_active_backends,
    is_missing_job,
    select_backends,
)

# In descending order of severity.
CardState = Literal[
    "Failed", "Unfinished", "Missing", "Not run", "Nothing judged", "Passed with gaps", "Passed"
]


@dataclass(frozen=True)
class RealTimeFactor:
    """Seconds of computation per second of speech."""

    value: float
    description: str  # the stages, the model and the weight types that `value` covers


@dataclass(frozen=True)
class BackendCard:
    """What the reports show about one backend. `run` holds only that backend, named by its unique label."""

    run: Run

    @property
    def backend(self) -> BackendInfo:
        """The backend's description."""
        return self.run.backends[0]

    @property
    def name(self) -> str:
        """The backend's label, which is unique in the report."""
        return self.backend.name

    @cached_property
    def classifier(self) -> ResultClassifier:
        """The classifier of this backend's results."""
        return ResultClassifier(self.run.backends)

    @cached_property
    def has_run(self) -> bool:
        """Whether the backend started any case."""
        return bool(find_active_backends(self.run))

    @property
    def is_absent(self) -> bool:
        """Whether the machine lacks the backend, and it is not required."""
        if self.has_run or self.backend.required:
            return False
        return bool(self.backend.unavailable or self.run.results)

    @cached_property
    def category_counts(self) -> Counter[StatusCategory]:
        """The number of results in each status category."""
        return Counter(map(self.classifier.get_status_category, self.run.results))

    @cached_property
    def failed_results(self) -> list[Result]:
        """The results that fail the run, most severe first."""
        failed = [
            result for result in self.run.results if self.classifier.get_status_category(result) == "fail"
        ]
        return sorted(failed, key=self.classifier.get_severity_key)

    @cached_property
    def failure_messages(self) -> list[str]:
        """The reasons that this backend's part of the run fails."""
        return list_run_failures(self.run)

    @cached_property
    def state(self) -> CardState:
        """The overall state, as the card shows it."""
        counts = self.category_counts
        if is_missing_job(self.run):
            return "Missing"
        if self.failed_results:
            return "Failed"
        if not self.has_run and (self.backend.unavailable or self.run.results):
            return "Not run"
        if not self.run.finished:
            return "Unfinished"
        if not counts["pass"] and (self.backend.unavailable or not counts["known"]):
            return "Nothing judged"
        if self.failure_messages:
            return "Failed"
        return "Passed with gaps" if counts["known"] or counts["skip"] else "Passed"

    @property
    def category(self) -> StatusCategory:
        """The status category of `state`."""
        match self.state:
            case "Passed":
                return "pass"
            case "Passed with gaps":
                return "known"
            case "Not run" | "Nothing judged" if not self.backend.required:
                return "skip"
            case _:
                return "fail"

    @cached_property
    def worst_result(self) -> Result | None:
        """The result that `headline` describes, if it describes one."""
        candidates = self.run.results if self.state == "Passed with gaps" else self.failed_results
        return min(candidates, key=self.classifier.get_severity_key, default=None)

    @property
    def headline(self) -> str:
        """One sentence that explains `state`."""
        if self.worst_result:
            return self._describe_worst_result(self.worst_result)
        match self.state:
            case "Missing":
                return MISSING_JOB_MESSAGE
            case "Not run":
                return self.backend.unavailable or self.run.results[0].message
            case "Unfinished":
                return f"The job stopped after {format_count(len(self.run.results), 'case')}."
            case "Nothing judged":
                return self.backend.unavailable or "No case passed or failed."
            case "Failed":
                return self.failure_messages[0]
            case _ if self.run.skips_timing:
                return "Every case is right. Speed was not checked."
            case _:
                return "Every case is right and within its ceilings."

    def _describe_worst_result(self, result: Result) -> str:
        sentence = describe_result(result) + (", as expected." if result.expected else ".")
        if self.state == "Passed with gaps" and not self.category_counts["known"]:
            return f"No failure, but {sentence[0].lower()}{sentence[1:]}"
        return sentence

    @property
    def worst_failure_by_op(self) -> dict[str, Result]:
        """The most severe failure of each failing op."""
        failures: dict[str, Result] = {}
        for result in self.failed_results:
            failures.setdefault(_get_failing_op(result), result)
        return failures

    @property
    def example_failures(self) -> list[Result]:
        """The failures, ordered so that each pair of op and verdict appears once before any repeats."""
        occurrence_counts: Counter[tuple[str, str]] = Counter()

        def count_occurrence(result: Result) -> int:
            key = (_get_failing_op(result), result.verdict)
            occurrence_counts[key] += 1
            return occurrence_counts[key]

        return sorted(self.failed_results, key=count_occurrence)

    @property
    def details(self) -> list[tuple[str, str]]:
        """The non-empty (label, value) pairs that describe the backend."""
        details = {
            "Device": self.backend.device,
            "Driver": self.backend.driver,
            "Engine": f"{self.backend.engine} {self.backend.version}".strip(),
            "Precision": self.precision,
            "Covers": self.coverage,
            "Checked": self.checked_scope,
        }
        return [(label, value) for label, value in details.items() if value]

    @property
    def precision(self) -> str:
        """The contracts that the cases were held to; without any, what the runner says of itself."""
        return describe_contracts(self.run.results) or self.backend.precision

    @property
    def checked_scope(self) -> str:
        """For each model, the stages and the fraction of the nodes that were checked."""
        return ". ".join(describe_coverage(self.run.goldens, self.run.results))

    @property
    def coverage(self) -> str:
        """The tier, and the models that ran, grouped by their kind of weights."""
        prefixes = {golden.model: f"{golden.weights} weights: " for golden in self.run.goldens}
        models_by_prefix: dict[str, list[str]] = defaultdict(list)
        for model in sorted({result.model for result in self.run.results if result.verdict != "not-run"}):
            models_by_prefix[prefixes.get(model, "")].append(model)
        clauses = [f"{self.run.tier} tier"] if self.run.tier else []
        if self.run.skips_timing:
            clauses.append("speed not checked")
        clauses += [prefix + join_unique(models) for prefix, models in models_by_prefix.items()]
        return "; ".join(clauses)

    @cached_property
    def real_time_factor(self) -> RealTimeFactor | None:
        """The sum over the timed true-width stages of the model that has the most such stages."""
        results_by_stage: dict[tuple[str, str], list[Result]] = defaultdict(list)
        for result in self.run.results:
            if result.op is None:
                results_by_stage[result.model, result.stage].append(result)
        timed_stages: dict[str, dict[str, tuple[float, str]]] = defaultdict(dict)
        for (model, stage), results in results_by_stage.items():
            representative = select_representative_result(results)
            factor = compute_real_time_factor(representative)
            if representative and factor:
                timed_stages[model][stage] = (factor, representative.weight_type)
        if not timed_stages:
            return None
        model, stages = max(timed_stages.items(), key=lambda item: len(item[1]))
        factors, weight_types = zip(*stages.values(), strict=True)
        return RealTimeFactor(sum(factors), f"{' + '.join(stages)} of {model}, {join_unique(weight_types)}")


def build_cards(run: Run, labels: Mapping[str, str]) -> list[BackendCard]:
    """Build a card for each backend of `run`. It keeps a problem of `run` unless that names only others."""
    results_by_backend = group_by_backend(run.results)
    names_by_problem = {
        problem: {token.rstrip(":.") for token in re.findall(r"[\w:@./-]+", problem)} & labels.keys()
        for problem in run.problems
    }
    cards = []
    for backend in run.backends:
        backend_run = replace(
            run,
            results=results_by_backend.get(backend.name, []),
            backends=[backend],
            problems=[
                problem for problem, names in names_by_problem.items() if backend.name in names or not names
            ],
        )
        cards.append(BackendCard(select_backends(backend_run, {backend.name: labels[backend.name]})))
    return cards


def _get_failing_op(result: Result) -> str:
    """Return the op that failed, or the stage if the op is unknown."""
    return result.op or result.failing_op or result.stage
