"""The parts of a recorder: capturing runs, writing a golden atomically, and cache eviction."""
