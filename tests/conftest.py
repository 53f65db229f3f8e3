"""With TTSCONFORM_NO_SKIPS set, as in CI, a test that skips fails."""

import os

import pytest

ALLOWED_SKIP_REASON = "the official listings"  # they are not part of the repository


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    return forbid_skip((yield))


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    return forbid_skip((yield))


def forbid_skip(report):
    if (
        os.environ.get("TTSCONFORM_NO_SKIPS")
        and report.skipped
        and ALLOWED_SKIP_REASON not in str(report.longrepr)
    ):
        report.outcome = "failed"
        report.longrepr = f"no test may skip here: {report.longrepr}"
    return report
