"""Runners: one package for each engine, and the worker processes that isolate them from the suite."""
