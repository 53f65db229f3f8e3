"""The names of the files in a run's output directory."""

RESULTS_FILE_NAME = "results.json"
DASHBOARD_FILE_NAME = "index.html"
JUNIT_FILE_NAME = "junit.xml"
SUMMARY_FILE_NAME = "summary.md"

# The files that are rendered from the results file.
REPORT_FILE_NAMES = (DASHBOARD_FILE_NAME, JUNIT_FILE_NAME, SUMMARY_FILE_NAME)
