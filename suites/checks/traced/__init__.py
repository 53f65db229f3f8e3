"""Checks a traced ggml program against a reference model, finding each tensor by its values."""
