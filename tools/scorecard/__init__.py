"""Scores the suite, and other tools' comparison rules, on injected faults and on correct engines."""
