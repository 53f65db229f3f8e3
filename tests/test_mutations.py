"""Detects renames that break benchmarks/mutations.py, which matches source text and test names."""

import re
import runpy
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
SCRIPT_GLOBALS = runpy.run_path(str(ROOT / "benchmarks" / "mutations.py"))
MUTATIONS = SCRIPT_GLOBALS["MUTATIONS"]
apply_mutation = SCRIPT_GLOBALS["apply_mutation"]

for_each_mutation = pytest.mark.parametrize("mutation", MUTATIONS, ids=lambda mutation: mutation.name)


@for_each_mutation
def test_pattern_matches_source_exactly_once(mutation):
    source = (ROOT / mutation.source_path).read_text("utf-8")
    assert apply_mutation(mutation, source) != source


@for_each_mutation
def test_keyword_occurs_in_test_name_or_parameter(mutation):
    test_source = (ROOT / mutation.test_path).read_text("utf-8")
    test_names = re.findall(r"^def (test_\w+)", test_source, re.MULTILINE)
    is_parameter = f'"{mutation.test_keyword}"' in test_source and "-" in mutation.test_keyword
    assert is_parameter or any(mutation.test_keyword in name for name in test_names)


@pytest.mark.parametrize("copy_count", [0, 2])
def test_missing_or_ambiguous_pattern_is_rejected(copy_count):
    mutation = MUTATIONS[0]
    source = (ROOT / mutation.source_path).read_text("utf-8")
    with pytest.raises(ValueError, match=f"has {copy_count} matches"):
        apply_mutation(mutation, source * copy_count)
