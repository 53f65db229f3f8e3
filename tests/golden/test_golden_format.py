"""The manifest's declarations, and the validation of nodes with several outputs."""

import dataclasses

import pytest
from helpers.golden_support import FORMAT_1_DIRECTORY, NARROW_DIRECTORY
from msgspec.structs import replace

from ttsconform.fixtures.ops.graph import Graph, Node, Spec
from ttsconform.fixtures.ops.schemas import OPS
from ttsconform.golden.files import read_manifest, write_manifest
from ttsconform.golden.format import GraphTemplate
from ttsconform.golden.size_limits import estimate_peak_bytes
from ttsconform.golden.store import goldens_for
from ttsconform.golden.validation import validate_manifest


def test_names_imply_the_declarations_that_a_manifest_lacks():
    manifest = read_manifest(FORMAT_1_DIRECTORY)
    assert manifest.declared_true_widths is None
    assert manifest.has_true_widths
    assert not replace(manifest, model="any-narrow").has_true_widths
    assert manifest.stage_roles == {"talker_step": "decode_step", "vocoder": "vocoder"}


def test_declarations_are_stored_and_override_names(tmp_path):
    manifest = read_manifest(NARROW_DIRECTORY)
    roles = {"prefill": "encoder"}
    write_manifest(tmp_path, replace(manifest, declared_true_widths=True, declared_stage_roles=roles))
    stored_manifest = read_manifest(tmp_path)
    assert stored_manifest.has_true_widths
    assert stored_manifest.stage_roles == roles


def test_smoke_goldens_declare_what_their_names_imply():
    for golden in goldens_for("smoke", []):
        implied = replace(golden.manifest, declared_true_widths=None, declared_stage_roles=None)
        assert golden.manifest.declared_true_widths == implied.has_true_widths
        assert golden.manifest.declared_stage_roles == implied.stage_roles


@pytest.fixture
def two_output_graph(monkeypatch):
    """A graph whose only output is the second output of a node."""
    schema = dataclasses.replace(OPS["tanh"], name="duplicate", extra_shape_rules=(OPS["tanh"].shape_rule,))
    monkeypatch.setitem(OPS, "duplicate", schema)
    node = Node(op="duplicate", inputs=("x",), output="first", extra_outputs=("second",))
    return Graph({"x": Spec((2, 8))}, {}, (node,), ("second",))


def test_extra_output_can_be_a_graph_output(two_output_graph):
    template = GraphTemplate("vocoder", "frames", (), two_output_graph, output_kinds={"second": "audio"})
    manifest = replace(read_manifest(FORMAT_1_DIRECTORY), recordings=(), templates=(template,))
    validate_manifest(manifest, {})


def test_peak_memory_counts_every_output(two_output_graph):
    assert estimate_peak_bytes(two_output_graph) == 3 * Spec((2, 8)).nbytes
