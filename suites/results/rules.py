"""Reads user-written TOML files. Most are lists of rules, which select cases by two glob patterns."""

import tomllib
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

import msgspec

from ttsconform.fixtures.errors import InputError

MAX_TOML_FILE_BYTES = 2**24


class Rule(msgspec.Struct, frozen=True, forbid_unknown_fields=True, kw_only=True):
    """A pair of glob patterns, for backend names and for case ids."""

    backend: str = "*"
    case: str

    def matches(self, backend_name: str, case_id: str) -> bool:
        """Return whether both patterns match, ignoring letter case and surrounding whitespace."""
        return self.matches_backend(backend_name) and matches_pattern(case_id, self.case)

    def matches_backend(self, backend_name: str) -> bool:
        """Return whether the backend pattern matches."""
        return matches_pattern(backend_name, self.backend)


def normalize_text(text: str) -> str:
    """Strip and case-fold `text` for comparison."""
    return text.strip().casefold()


def matches_pattern(text: str, pattern: str) -> bool:
    """Return whether `text` matches the glob `pattern`, ignoring letter case and surrounding whitespace."""
    return fnmatchcase(normalize_text(text), normalize_text(pattern))


def read_toml(path: Path) -> dict[str, Any]:
    """Parse the TOML file at `path`. Raises `InputError` if it is unreadable, malformed or too large."""
    try:
        if path.stat().st_size > MAX_TOML_FILE_BYTES:
            raise InputError(f"{path} is over 16 MiB, the limit for such a file")
        return tomllib.loads(path.read_text("utf-8-sig"))
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 text: save it as UTF-8") from None
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not TOML: {error}") from None


def read_rules[RuleT: Rule](path: Path, table_name: str, rule_type: type[RuleT]) -> list[RuleT]:
    """Read the `[[table_name]]` tables of the file at `path` as `rule_type`. No other key is allowed."""
    fields = [(table_name, list[rule_type], [])]  # type: ignore[valid-type, var-annotated]
    file_type: Any = msgspec.defstruct("File", fields, forbid_unknown_fields=True)
    try:
        return list(getattr(msgspec.convert(read_toml(path), file_type), table_name))
    except msgspec.ValidationError as error:
        raise InputError(f"{path} is not a list of [[{table_name}]] tables: {error}") from None
