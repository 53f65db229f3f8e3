"""A digest of the source code and data that determine a golden's content.

Source files are parsed and never imported, because the models import torch.
"""

import ast
import hashlib
from collections.abc import Iterable, Iterator
from pathlib import Path

from ttsconform import fixtures
from ttsconform.fixtures.models.registry import MODELS
from ttsconform.golden.format import FORMAT_VERSION

CAPTURE_SOURCE = Path(__file__).parent / "recording" / "capture.py"

_FIXTURES_DIRECTORY = Path(fixtures.__path__[0])
# The semantics of the ops are part of the format, so imports of the schemas and the oracle are not followed.
_FOLLOWED_MODULES = ("models", "torch_ops")


def compute_fingerprint(model_name: str, tensor_file_hashes: Iterable[str] = ()) -> str:
    """Return a digest of the format version, the model's name and the code that records it.

    Pass `tensor_file_hashes` if the tensors depend on user data, such as a checkpoint.
    """
    digest = hashlib.sha256(" ".join([str(FORMAT_VERSION), model_name, *tensor_file_hashes]).encode())
    model_sources = list_model_sources(model_name) if model_name in MODELS else []
    for path in (CAPTURE_SOURCE, *model_sources):
        digest.update(hashlib.sha256(path.read_text("utf-8").encode()).digest())
    return digest.hexdigest()[:16]


def list_model_sources(model_name: str) -> list[Path]:
    """Return the source files of a model's module and of the model code that it imports, transitively."""
    # The model's own file is read unconditionally: a wrong module name raises FileNotFoundError.
    pending_paths = [_get_source_path(["models", *MODELS[model_name].module_name.split(".")])]
    visited_paths: set[Path] = set()
    while pending_paths:
        path = pending_paths.pop()
        if path not in visited_paths:
            visited_paths.add(path)
            pending_paths.extend(_find_imported_sources(path))
    return sorted(visited_paths, key=Path.as_posix)


def _get_source_path(module_parts: list[str]) -> Path:
    return _FIXTURES_DIRECTORY.joinpath(*module_parts).with_suffix(".py")


def _find_imported_sources(path: Path) -> Iterator[Path]:
    """Yield the files under `_FOLLOWED_MODULES` that `path` imports, inside functions too."""
    prefix = f"{fixtures.__name__}."
    for name in _list_imported_names(path):
        module_parts = name.removeprefix(prefix).split(".")
        if name.startswith(prefix) and module_parts[0] in _FOLLOWED_MODULES:
            source_path = _get_source_path(module_parts)
            if source_path.is_file():
                yield source_path


def _list_imported_names(path: Path) -> list[str]:
    """Return the dotted names that may be modules: `from a import b` gives `a` and `a.b`."""
    names: list[str] = []
    for node in ast.walk(ast.parse(path.read_text("utf-8"))):
        if isinstance(node, ast.Import):
            names.extend(alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            if node.level or node.module is None:
                raise ValueError(f"{path}:{node.lineno}: fingerprints do not follow relative imports")
            names.append(node.module)
            names.extend(f"{node.module}.{alias.name}" for alias in node.names)
    return names
