"""Runs and times cases on a device. The `checks` package decides what the measurements mean."""
