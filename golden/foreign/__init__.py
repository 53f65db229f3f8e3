"""Records op cases from a user's own PyTorch or ONNX model: see docs/own-models.md."""
