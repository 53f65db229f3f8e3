"""The cases of a user's own ONNX file: every node, the whole graph, its history and its original."""

from ttsconform.suites.native.onnx.cases import generate_cases

__all__ = ["generate_cases"]
