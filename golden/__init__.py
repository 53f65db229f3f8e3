"""Goldens: recorded runs of a model, with their format, validation, storage and recorders.

`store` and the modules that it imports read goldens, and import no engine and no recorder.
`recorder` and `recording` record the reference models. `foreign` records a user's own model.
"""
