"""Scripted cases that depend on a length, a call history or a memory layout. See docs/scenarios.md."""
