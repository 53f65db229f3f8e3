"""Renders JUnit XML: a suite for each backend, with a failure or an error exactly if the report is red."""

import re
from xml.etree.ElementTree import Element, SubElement, indent, tostring

from ttsconform.suites.results.schema import Result
from ttsconform.tools.report.cards import BackendCard
from ttsconform.tools.report.classification import StatusCategory
from ttsconform.tools.report.overview import Overview

INVALID_XML_CHARACTER = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\ufffe\uffff]")
# Each count attribute of a suite, and the tag that it counts.
COUNTED_TAGS = {"tests": "testcase", "failures": "failure", "errors": "error", "skipped": "skipped"}


def render_junit(overview: Overview) -> bytes:
    """Render `overview` as JUnit XML in UTF-8."""
    root = Element("testsuites", name="ttsconform")
    for card in [*overview.cards, *overview.absent_cards]:
        _add_backend_suite(root, card)
    # Some failures belong to no case: a missing job, a regression, a run with no conclusive result.
    if overview.failure_messages:
        suite = SubElement(root, "testsuite", name="ttsconform")
        _add_error(suite, "the run", overview.headline, "\n".join(overview.failure_messages))
    for element in [root, *root]:
        for attribute, tag in COUNTED_TAGS.items():
            element.set(attribute, str(sum(1 for _ in element.iter(tag))))
        element.set("time", f"{sum(float(case.attrib['time']) for case in element.iter('testcase')):.3f}")
    del root.attrib["skipped"]  # Jenkins' xUnit schema forbids it there
    indent(root)
    text = INVALID_XML_CHARACTER.sub("\ufffd", tostring(root, encoding="unicode"))
    return f'<?xml version="1.0" encoding="utf-8"?>\n{text}\n'.encode()


def _add_backend_suite(root: Element, card: BackendCard) -> None:
    suite = SubElement(root, "testsuite", name=card.name)
    properties = SubElement(suite, "properties")
    values = {name: getattr(card.backend, name) for name in ("engine", "version", "device", "driver")}
    for name, value in (values | {"precision": card.precision, "checked": card.checked_scope}).items():
        SubElement(properties, "property", name=name, value=value)
    for result in card.run.results:
        _add_test_case(suite, result, card.classifier.get_status_category(result))
    for _, case_id in card.run.running:
        _add_error(suite, case_id, "The job stopped while this case was running.")
    if card.state in ("Missing", "Unfinished"):
        _add_error(suite, "the job", card.headline)


def _add_test_case(suite: Element, result: Result, category: StatusCategory) -> None:
    seconds = f"{(result.time_ms or 0) / 1000:.3f}"
    test_case = SubElement(suite, "testcase", classname=result.backend, name=result.id, time=seconds)
    message = ": ".join(filter(None, [result.verdict, result.message]))
    match category:
        case "fail":
            failure = SubElement(test_case, "failure", type=result.verdict, message=message)
            lines = [result.message, result.shapes, result.diagnosis, result.replay, result.output]
            failure.text = "\n".join(filter(None, lines))
        case "known":
            SubElement(test_case, "skipped", message=f"expected ({result.expectation}) {message}")
        case "skip":
            SubElement(test_case, "skipped", message=message)


def _add_error(suite: Element, name: str, message: str, text: str = "") -> None:
    test_case = SubElement(suite, "testcase", classname=suite.attrib["name"], name=name, time="0")
    SubElement(test_case, "error", message=message).text = text
