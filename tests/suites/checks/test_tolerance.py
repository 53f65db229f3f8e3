"""The oracle's error bounds, and the value checks that use them."""

from itertools import pairwise

import numpy as np
import pytest
from helpers.op_samples import build_node_graph, build_sample_graph
from hypothesis import given, settings
from hypothesis import strategies as st

from ttsconform.fixtures.ops.graph import Graph, Node, Spec
from ttsconform.fixtures.ops.oracle import ExpectedValue, compute_exact_value, evaluate_node
from ttsconform.fixtures.ops.precision import Contract
from ttsconform.fixtures.ops.schemas import OPS
from ttsconform.fixtures.ops.seeding import create_seeded_sources
from ttsconform.fixtures.ops.sources import Positions, Seeded, create_given_source, load_values
from ttsconform.suites.cases.output_sampling import choose_output_sample
from ttsconform.suites.cases.probes import generate_probes
from ttsconform.suites.cases.tiers import TIERS
from ttsconform.suites.cases.workload import Workload
from ttsconform.suites.checks.tolerance import compare_values
from ttsconform.suites.checks.value_check import check_op_output, check_stage_outputs, find_first_wrong_node
from ttsconform.tools.scorecard.arithmetic import (
    F16_ACCUMULATION_CONTRACT,
    INT8_CONTRACT,
    multiply_with_f16_accumulator,
)
from ttsconform.tools.scorecard.engine import KERNELS, round_to_bf16, round_to_f16

F32_CONTRACT = Contract()
ROUNDING_FUNCTIONS = {"f32": lambda x: x.astype(np.float32), "f16": round_to_f16, "bf16": round_to_bf16}
# In a sequence, each contract is looser than the one before. f16 has more precision than bf16 and less
# range, so no sequence has both.
CONTRACT_SEQUENCES = [
    [F32_CONTRACT, Contract("f16"), Contract("f16", "f16"), F16_ACCUMULATION_CONTRACT],
    [
        F32_CONTRACT,
        Contract("tf32"),
        Contract("bf16"),
        Contract("bf16", output="bf16"),
        Contract("bf16", "bf16", "bf16"),
    ],
    [F32_CONTRACT, Contract(int8_block=32), INT8_CONTRACT, Contract("f16", "f16", int8_block=32)],
    [F32_CONTRACT, Contract(trig_error=2**-21), Contract(trig_error=2**-11, transforms=True)],
]
CONTRACTS = st.sampled_from([contract for sequence in CONTRACT_SEQUENCES for contract in sequence])
SEEDS = st.integers(0, 10**6)
INPUT_SPREADS = st.sampled_from([0, 1e-30, 1e-6, 1e-2, 1, 30])
deterministic_settings = settings(derandomize=True, deadline=None, max_examples=12, database=None)


def build_sample_workload(op, seed, input_spread=1):
    graph = build_sample_graph(op, seed, batch=seed % 3 == 0)
    first_input = graph.nodes[0].inputs[0]
    return Workload(
        graph, create_seeded_sources(graph, seed) | {first_input: Seeded(seed, spread=input_spread)}
    )


def load_inputs(workload):
    graph = workload.graph
    return [load_values(workload.sources[name], graph.specs[name]) for name in graph.nodes[0].inputs]


def run_kernel(workload, **kernel_options):
    (node,) = workload.graph.nodes
    with np.errstate(over="ignore"):
        return KERNELS[node.op](*map(np.array, load_inputs(workload)), **node.attrs, **kernel_options)


@pytest.mark.parametrize("op", OPS)
@deterministic_settings
@given(SEEDS, INPUT_SPREADS, CONTRACTS)
def test_correctly_rounded_result_passes(op, seed, input_spread, contract):
    workload = build_sample_workload(op, seed, input_spread)
    exact = compute_exact_value(workload.graph.nodes[0], load_inputs(workload))
    assert check_op_output(workload, contract, ROUNDING_FUNCTIONS[contract.output](exact)).problem == ""


@pytest.mark.parametrize("op", OPS)
@deterministic_settings
@given(SEEDS, INPUT_SPREADS, st.sampled_from(CONTRACT_SEQUENCES))
def test_bound_never_tightens_as_precision_decreases(op, seed, input_spread, contracts):
    workload = build_sample_workload(op, seed, input_spread)
    (node,) = workload.graph.nodes
    sigmas = [evaluate_node(node, load_inputs(workload), contract).sigma for contract in contracts]
    for tight, loose in pairwise(sigmas):
        assert np.all(loose >= tight * (1 - 1e-5))  # the variances are themselves summed in f32


@pytest.mark.parametrize("op", OPS)
@deterministic_settings
@given(SEEDS, INPUT_SPREADS)
def test_f32_arithmetic_passes(op, seed, input_spread):
    workload = build_sample_workload(op, seed, input_spread)
    assert check_op_output(workload, F32_CONTRACT, run_kernel(workload)).problem == ""


@pytest.mark.parametrize("op", OPS)
@deterministic_settings
@given(SEEDS)
def test_one_element_off_by_a_thousandth_of_the_peak_fails(op, seed):
    workload = build_sample_workload(op, seed)
    actual = np.array(run_kernel(workload))
    actual.flat[seed % actual.size] += 1e-3 * max(1, np.abs(actual).max())
    assert check_op_output(workload, F32_CONTRACT, actual).accuracy.mismatch_count == 1


def build_large_workload(op):
    attrs = {"stride": 2, "groups": 1}
    graphs = {
        "linear": build_node_graph("linear", [(300, 1024), (900, 1024), (900,)]),
        "conv1d": build_node_graph(
            "conv1d", [(256, 500), (700, 256, 3), (700,)], **attrs, dilation=2, pad_left=4, pad_right=0
        ),
        "conv_transpose1d": build_node_graph(
            "conv_transpose1d", [(512, 150), (512, 600, 4), (600,)], **attrs, trim_left=1, trim_right=1
        ),
        "snake": build_node_graph("snake", [(3, 70_000), (3,), (3,)]),
    }
    return Workload(graphs[op])


@pytest.mark.parametrize("op", ["linear", "conv1d", "conv_transpose1d", "snake"])
def test_output_sample_matches_full_oracle_includes_corners_and_detects_any_nan(op):
    workload = build_large_workload(op)
    (node,) = workload.graph.nodes
    inputs = load_inputs(workload)
    actual = run_kernel(workload)
    sample = choose_output_sample(workload.graph, node)
    sampled_expected = sample.evaluate_node(node, inputs, F32_CONTRACT)
    full_expected = evaluate_node(node, inputs, F32_CONTRACT)
    for sampled, full in zip(sampled_expected, full_expected, strict=True):
        np.testing.assert_allclose(sampled, sample.select_elements(node, full), rtol=1e-5)
    result = check_op_output(workload, F32_CONTRACT, actual, sampled=True)
    assert not result.problem
    assert 3000 < result.accuracy.checked_count < actual.size / 4
    unsampled_index = tuple(
        min(set(range(size)) - set(indices), default=0)
        for size, indices in zip(actual.shape, sample.get_indices(node, actual.shape), strict=True)
    )
    for index, value in (((0, 0), 99), ((-1, -1), 99), (unsampled_index, np.nan)):
        corrupted = actual.copy()
        corrupted[index] = value
        assert check_op_output(workload, F32_CONTRACT, corrupted, sampled=True).accuracy.mismatch_count == 1


def create_expected_zeros(shape):
    return ExpectedValue(np.zeros(shape), sigma=np.ones(shape))


@pytest.mark.parametrize("value", [6.1, np.nan, np.inf, -np.inf])
def test_one_element_beyond_its_bound_fails(value):
    actual = np.zeros((10, 100))
    expected = create_expected_zeros(actual.shape)
    actual[3, 5] = 5.9
    assert not compare_values(actual, expected).problem
    actual[3, 5] = value
    assert "1 of 1,000 elements" in compare_values(actual, expected).problem


def test_small_errors_in_all_elements_fail_the_rms_limit():
    expected = create_expected_zeros((10, 100))
    assert not compare_values(np.full((10, 100), 1.4), expected).problem
    assert "RMS" in compare_values(np.full((10, 100), 1.6), expected).problem


def test_broadcastable_shape_mismatch_fails():
    assert "shape" in compare_values(np.zeros((1, 5)), create_expected_zeros((3, 5))).problem
    workload = build_sample_workload("silu", 1)
    assert "shape" in check_op_output(workload, F32_CONTRACT, run_kernel(workload)[None]).problem
    large_workload = build_large_workload("snake")
    doubled_output = np.tile(run_kernel(large_workload), 2)
    assert "shape" in check_op_output(large_workload, F32_CONTRACT, doubled_output, sampled=True).problem


def test_short_error_burst_in_long_audio_fails_the_window_limit():
    actual = np.zeros((1, 24_000))
    actual[0, 1300:1340] = 4
    expected = create_expected_zeros(actual.shape)
    assert not compare_values(actual, expected).problem
    assert "samples from 1,280" in compare_values(actual, expected, "audio").problem


@pytest.mark.parametrize(("margin", "should_fail"), [(7, True), (5, False)])
def test_logits_must_select_a_token_whose_margin_exceeds_the_bound(margin, should_fail):
    expected = create_expected_zeros((1, 100))
    expected.value[0, 9] = margin
    actual = np.zeros((1, 100))
    actual[0, 9] = margin - 4
    actual[0, 4] = 4
    assert ("picks token 4" in compare_values(actual, expected, "logits").problem) == should_fail


def test_exact_probe_detects_a_dropped_term_that_is_within_the_f16_bound():
    graph = build_node_graph("linear", [(4, 8192), (256, 8192)])
    contract = F16_ACCUMULATION_CONTRACT

    def multiply_without_last_term(a, b):
        return multiply_with_f16_accumulator(a[:, :-1], b[:-1], terms_per_step=512)

    seeded_workload = Workload(graph)
    faulty_output = run_kernel(seeded_workload, matmul=multiply_without_last_term)
    assert not check_op_output(seeded_workload, contract, faulty_output).problem

    probes = generate_probes(graph, TIERS["smoke"])
    probe_workload = next(probe.workload for probe in probes if probe.is_exact and probe.weight_type == "f16")
    faulty_output = run_kernel(probe_workload, matmul=multiply_without_last_term)
    assert check_op_output(probe_workload, contract, faulty_output, is_exact=True).problem
    assert not check_op_output(probe_workload, contract, run_kernel(probe_workload), is_exact=True).problem


def test_q4_k_offsets_may_be_summed_separately_even_with_an_outlier():
    graph = build_node_graph("linear", [(1, 256), (2048, 256)]).with_weight_type("q4_k")
    x = np.full((1, 256), 0.01, np.float32)
    x[0, 7] = 3001.7
    workload = Workload(graph, {"x": create_given_source(x)})
    weight = load_inputs(workload)[1]
    offsets = weight.reshape(-1, 8, 32).min(axis=-1).repeat(32, axis=-1)
    actual = x @ (weight - offsets).T + x @ offsets.T
    assert not check_op_output(workload, F32_CONTRACT, actual).problem
    assert compare_values(actual, evaluate_node(graph.nodes[0], [x, weight], F32_CONTRACT)).problem
    assert check_op_output(workload, F32_CONTRACT, round_to_f16(actual)).problem


def test_values_beyond_the_range_of_f16_tensors_are_reported_as_range_overflow():
    workload = build_sample_workload("scale", 1, input_spread=1e6)
    actual = np.full_like(run_kernel(workload), np.inf)
    assert check_op_output(workload, F16_ACCUMULATION_CONTRACT, actual).range_overflow
    assert not check_op_output(workload, Contract("f16"), actual).range_overflow


def build_layer_stack(layer_count):
    nodes = []
    for index in range(layer_count):
        nodes.append(Node("linear", (f"x{index}", f"w{index}"), f"y{index}"))
        nodes.append(Node("rms_norm", (f"y{index}", "gain"), f"x{index + 1}", {"eps": 1e-6}))
    weights = {f"w{index}": Spec((64, 64)) for index in range(layer_count)} | {"gain": Spec((64,))}
    return Workload(Graph({"x0": Spec((8, 64))}, weights, tuple(nodes), (f"x{layer_count}",)))


def run_graph(workload, f16_outputs=()):
    """Return every tensor of the graph, computed in f32 with the tensors `f16_outputs` rounded to f16."""
    tensors = {
        name: load_values(workload.sources[name], spec) for name, spec in workload.graph.leaves.items()
    }
    for node in workload.graph.nodes:
        output = KERNELS[node.op](*map(tensors.get, node.inputs), **node.attrs)
        tensors[node.output] = round_to_f16(output) if node.output in f16_outputs else output
    return tensors


def test_stage_is_checked_against_its_contract_and_its_first_wrong_node_is_found():
    workload = build_layer_stack(6)
    f32_contracts = [F32_CONTRACT] * 12
    f32_tensors = run_graph(workload)
    f16_tensors = run_graph(workload, f16_outputs=("y3", "y5"))
    assert not check_stage_outputs(workload, f32_contracts, f32_tensors, {}).problem
    assert check_stage_outputs(workload, f32_contracts, f16_tensors, {}).problem
    assert not check_stage_outputs(workload, [F16_ACCUMULATION_CONTRACT] * 12, f16_tensors, {}).problem
    assert find_first_wrong_node(workload, f32_contracts, f32_tensors) is None
    assert find_first_wrong_node(workload, f32_contracts, f16_tensors)[0].output == "y3"


def test_in_place_cache_write_is_not_wrong_because_of_later_writes():
    nodes = (
        Node("kv_write", ("empty", "a", "first"), "half"),
        Node("kv_write", ("half", "b", "second"), "full"),
    )
    inputs = {"empty": Spec((2, 8)), "a": Spec((1, 8)), "b": Spec((1, 8))}
    inputs |= dict.fromkeys(("first", "second"), Spec((1,), "i32"))
    workload = Workload(Graph(inputs, {}, nodes, ("full",)), {"first": Positions(0), "second": Positions(1)})
    tensors = run_graph(workload)
    assert tensors["half"] is tensors["full"]
    assert find_first_wrong_node(workload, [F32_CONTRACT] * 2, tensors) is None
    tensors["full"][0, 3] += 1
    assert find_first_wrong_node(workload, [F32_CONTRACT] * 2, tensors)[0].output == "half"


def test_all_zero_stage_output_fails_under_the_loosest_contract():
    workload = build_layer_stack(40)
    contracts = [Contract("bf16", "bf16", "bf16", int8_block=32)] * 80
    assert check_stage_outputs(workload, contracts, {"x40": np.zeros((8, 64), np.float32)}, {}).problem


def create_region_fault(region, replacement):
    """Return a fault that overwrites `region` with `replacement`: a scalar, or a function of its values."""

    def inject_fault(output):
        output[region] = replacement(output[region]) if callable(replacement) else replacement
        return output

    return inject_fault


DIAGNOSIS_SHAPES = {"snake": [(16, 1000), (16,), (16,)], "linear": [(16, 64), (80, 64)], "tanh": [(16, 100)]}


@pytest.mark.parametrize(
    ("op", "inject_fault", "expected_text"),
    [
        (
            "snake",
            create_region_fault(np.s_[:, 900:], 0),
            "in the tail, from sample 900 on; stale or never written",
        ),
        ("snake", create_region_fault(np.s_[5], lambda y: y * 2), "in channel 5 alone; scaled by 2"),
        ("snake", create_region_fault(np.s_[:, 63::64], np.nan), "edges of tiles of 64 samples; NaN"),
        (
            "snake",
            create_region_fault(np.s_[2, 7], np.inf),
            "one element is bad, at channel 2, sample 7; overflowed",
        ),
        ("snake", lambda y: np.roll(y, 3, axis=-1), "shifted by +3 along the last axis"),
        ("linear", round_to_f16, "as if computed with f16"),
        ("linear", round_to_bf16, "as if computed in bf16"),
        ("linear", lambda y: y * np.linspace(1, 1.001, 16)[:, None], "each row is scaled, by 1 to 1.001"),
        ("tanh", lambda y: y + 1e-4 * y**3, "another formula"),
        ("tanh", round_to_f16, "as if computed with f16"),
    ],
)
def test_diagnosis_reports_location_and_kind_of_fault(op, inject_fault, expected_text):
    workload = Workload(build_node_graph(op, DIAGNOSIS_SHAPES[op]))
    actual = inject_fault(run_kernel(workload))
    assert expected_text in check_op_output(workload, F32_CONTRACT, actual).diagnosis
