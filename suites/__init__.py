"""The verdict: the conformance tests, their checks and the pytest plugin."""
