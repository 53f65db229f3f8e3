"""Loads a backend that `--backend` names as `module:ATTRIBUTE`, so that a runner needs no packaging."""

import re
import sys
from collections.abc import Iterable
from pathlib import Path
from pkgutil import resolve_name

from ttsconform.fixtures.errors import InputError
from ttsconform.runners.backends import Backend

MODULE_REFERENCE = re.compile(r"[^\W\d][\w.]*:[^\W\d]\w*")  # `vulkan:1` is a device instead


def load_module_backends(names: Iterable[str], directory: Path) -> dict[str, Backend]:
    """Return the Backend of each of `names` that is a module reference. Modules may be in `directory`."""
    references = [name for name in names if MODULE_REFERENCE.fullmatch(name)]
    if references and str(directory) not in sys.path:
        sys.path.append(str(directory))  # workers inherit it
    backends = {}
    for reference in references:
        try:
            backends[reference] = resolve_name(reference)
        except Exception as error:  # the user's module may raise anything
            raise InputError(f"cannot load the backend {reference}: {error!r}") from error
        if not isinstance(backends[reference], Backend):
            raise InputError(f"{reference} is a {type(backends[reference]).__name__}, and not a Backend")
    return backends
