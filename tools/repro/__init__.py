"""Reduce a failing case to a small, stand-alone script that reproduces it: see docs/repro.md."""
