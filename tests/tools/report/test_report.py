"""`ttsconform report`: merging, gating, JUnit and Markdown."""

import socket
from xml.etree import ElementTree

import pytest
from helpers.report_samples import (
    MARKUP_TEXT,
    make_detailed_run,
    make_markup_run,
    make_result,
    make_run,
    run_report,
    save_run,
)
from hypothesis import given, settings
from hypothesis import strategies as st
from markdown_it import MarkdownIt

from ttsconform.fixtures.errors import InputError
from ttsconform.suites.results.reader import read_run
from ttsconform.suites.results.run_status import list_run_failures
from ttsconform.suites.results.schema import VERDICTS, BackendInfo, GoldenInfo
from ttsconform.tools.report import write_report
from ttsconform.tools.report.formatting import VERDICT_PHRASES
from ttsconform.tools.report.merge import merge_jobs, split_jobs
from ttsconform.tools.report.overview import build_overview
from ttsconform.tools.report.summary import render_summary

MARKDOWN = MarkdownIt("commonmark").enable(["table", "strikethrough"])
UNAVAILABLE_VULKAN = BackendInfo(name="vulkan", unavailable="install a driver")


def get_card_states(*runs, **options):
    return {card.name: card.state for card in build_overview(runs, **options).cards}


def count_junit_failures(output_directory):
    root = ElementTree.parse(output_directory / "junit.xml").getroot()
    return int(root.get("failures")) + int(root.get("errors"))


@pytest.mark.parametrize(
    ("job", "expected_state", "expected_status"),
    [
        (make_run(make_result("b")), "Passed", 0),
        (make_run(make_result("b"), make_result("b", "gelu", "unsupported")), "Passed with gaps", 0),
        (make_run(make_result("b", verdict="slow", expected=True)), "Passed with gaps", 0),
        (make_run(make_result("b", verdict="wrong")), "Failed", 1),
        (make_run(make_result("b"), problems=["a stale expectation"]), "Failed", 1),
        (
            make_run(
                make_result("b"),
                make_result("b", "gelu", "unsupported"),
                backends=[BackendInfo(name="b", required=True)],
            ),
            "Failed",
            1,
        ),
        (make_run(make_result("b"), finished=False, running=[("b", "the/case")]), "Unfinished", 1),
        (make_run(finished=False), "Unfinished", 1),
        (make_run(make_result("b", verdict="unsupported")), "Nothing judged", 1),
        (make_run(), "Nothing judged", 1),
        (make_run(backends=[BackendInfo(name="b", required=True, unavailable="no driver")]), "Not run", 1),
    ],
)
def test_passing_job_does_not_mask_another_jobs_state_in_any_output(
    tmp_path, job, expected_state, expected_status
):
    files = [save_run(tmp_path / "good.json", make_run(make_result("a"))), save_run(tmp_path / "b.json", job)]
    output_directory = tmp_path / "out"
    assert run_report(*files, "--out", output_directory) == expected_status
    merged = read_run(output_directory)
    assert get_card_states(merged) == {"a": "Passed", "b": expected_state}
    assert (
        bool(list_run_failures(merged))
        == bool(count_junit_failures(output_directory))
        == bool(expected_status)
    )
    for file_name in ("index.html", "summary.md"):
        assert ("Red: " if expected_status else "Green: ") in (output_directory / file_name).read_text(
            "utf-8"
        )
    assert run_report(output_directory, "--out", tmp_path / "again") == expected_status


def test_same_backend_name_in_two_jobs_gets_distinct_labels(tmp_path):
    save_run(
        tmp_path / "jobs/amd/results.json", make_run(make_result("vulkan", verdict="hang"), device="Radeon")
    )
    save_run(tmp_path / "jobs/intel/results.json", make_run(make_result("vulkan"), device="Arc"))
    assert run_report(tmp_path / "jobs", "--out", tmp_path / "out") == 1
    merged = read_run(tmp_path / "out")
    assert {result.backend: result.verdict for result in merged.results} == {
        "vulkan [amd]": "hang",
        "vulkan [intel]": "pass",
    }
    assert [backend.device for backend in merged.backends] == ["Radeon", "Arc"]


def test_backend_active_in_one_job_keeps_its_name():
    mac_job = make_run(
        make_result("ort-cpu"),
        make_result("vulkan", verdict="not-run"),
        backends=[UNAVAILABLE_VULKAN],
        job="mac",
    )
    assert get_card_states(mac_job, make_run(make_result("vulkan"), job="amd")) == {
        "ort-cpu": "Passed",
        "vulkan": "Passed",
    }


def test_run_problem_fails_only_the_backend_that_it_names():
    job = make_run(make_result("vulkan"), make_result("vulkan:1"), problems=["vulkan:1: over its budget"])
    assert get_card_states(job) == {"vulkan": "Passed", "vulkan:1": "Failed"}


def test_required_job_is_missing_until_it_reports(tmp_path):
    early = save_run(tmp_path / "linux.json", make_run(make_result("ort-cpu")))
    assert run_report(early, "--out", tmp_path / "first", "--require", "linux", "ort-cpu", "amd") == 1
    assert get_card_states(read_run(tmp_path / "first")) == {"amd": "Missing", "ort-cpu": "Passed"}
    assert count_junit_failures(tmp_path / "first")
    assert run_report(tmp_path / "first", "--out", tmp_path / "second") == 1
    late = save_run(tmp_path / "amd.json", make_run(make_result("vulkan")))
    assert run_report(tmp_path / "first", late, early, "--out", tmp_path / "third") == 0
    assert len(read_run(tmp_path / "third").results) == 2


def test_empty_input_directory_is_an_error_or_a_missing_job(tmp_path):
    empty = tmp_path / "amd"
    empty.mkdir()
    with pytest.raises(InputError, match=r"no results\.json"):
        run_report(empty, "--out", tmp_path / "out")
    assert run_report(empty, "--out", tmp_path / "out", "--require", "intel") == 1
    assert get_card_states(read_run(tmp_path / "out")) == {"intel": "Missing"}
    assert (
        run_report(
            empty, save_run(tmp_path / "a.json", make_run(make_result("a"))), "--out", tmp_path / "out"
        )
        == 1
    )
    assert get_card_states(read_run(tmp_path / "out")) == {"amd": "Missing", "a": "Passed"}


def test_required_backend_must_run_even_if_a_job_has_its_name(tmp_path):
    job = save_run(tmp_path / "vulkan.json", make_run(make_result("ort-cpu"), backends=[UNAVAILABLE_VULKAN]))
    assert run_report(job, "--out", tmp_path / "out") == 0
    assert run_report(job, "--out", tmp_path / "out", "--require", "vulkan") == 1
    assert get_card_states(read_run(tmp_path / "out"))["vulkan"] == "Not run"


def test_report_without_runs_fails(tmp_path):
    write_report([], tmp_path)
    assert count_junit_failures(tmp_path)


def test_different_golden_fingerprints_produce_a_warning(tmp_path, capsys):
    first, second = (save_run(tmp_path / f"{name}.json", make_run(make_result(name))) for name in "ab")
    other = save_run(
        tmp_path / "c.json", make_run(make_result("c"), goldens=[GoldenInfo("qwen", "seeded", "cccc")])
    )
    run_report(first, second, "--out", tmp_path / "out")
    assert "warning" not in capsys.readouterr().out
    assert run_report(first, other, "--out", tmp_path / "out") == 0
    for text in (
        capsys.readouterr().out,
        *((tmp_path / "out" / name).read_text("utf-8") for name in ("index.html", "summary.md")),
    ):
        assert "Different goldens of qwen" in text


def test_inputs_are_never_overwritten(tmp_path):
    first, second = (save_run(tmp_path / name / "results.json", make_run(make_result(name))) for name in "ab")
    original_bytes = first.read_bytes()
    for arguments in ([first, second], [tmp_path], [second, "--baseline", first.parent]):
        with pytest.raises(InputError, match="overwritten"):
            run_report(*arguments, "--out", tmp_path / "b/../a")
    assert run_report(first, "--out", first.parent) == 0
    assert (first.parent / "index.html").exists()
    assert first.read_bytes() == original_bytes


def test_input_errors_name_the_file(tmp_path):
    truncated = tmp_path / "truncated.json"
    truncated.write_text('{"format": 1, "results": [')
    for path in (truncated, tmp_path / "absent.json"):
        with pytest.raises(InputError, match=path.name):
            run_report(path, "--out", tmp_path / "out")
    with pytest.raises(InputError, match="cannot write"):
        run_report(save_run(tmp_path / "a.json", make_run(make_result("a"))), "--out", truncated)


def test_baseline_pairs_backends_by_device(tmp_path):
    def make_job(name, device, time_ms):
        return save_run(
            tmp_path / f"{name}.json", make_run(make_result("vulkan", time_ms=time_ms), device=device)
        )

    assert (
        run_report(make_job("a", "Fast", 10.0), make_job("b", "Slow", 100.0), "--out", tmp_path / "base") == 0
    )
    options = "--baseline", tmp_path / "base", "--out", tmp_path / "out"
    assert (
        run_report(
            make_job("a", "Slow", 100.0), make_job("c", "Fast", 10.0), make_job("d", "New", 900.0), *options
        )
        == 0
    )
    assert "Not in the baseline, so not compared: vulkan [d]" in (tmp_path / "out/summary.md").read_text(
        "utf-8"
    )
    assert run_report(make_job("a", "Fast", 100.0), make_job("b", "Slow", 100.0), *options) == 1
    assert get_card_states(read_run(tmp_path / "out")) == {"vulkan [a]": "Failed", "vulkan [b]": "Passed"}
    assert "10 ms → 100 ms" in (tmp_path / "out/summary.md").read_text("utf-8")
    assert count_junit_failures(tmp_path / "out")


def test_baseline_without_a_shared_backend_fails():
    assert build_overview([make_run(make_result("a"))], baseline=make_run(make_result("b"))).failure_messages


def test_backend_that_became_unavailable_is_a_regression():
    now = make_run(
        make_result("ort-cpu"), make_result("vulkan", verdict="not-run"), backends=[UNAVAILABLE_VULKAN]
    )
    assert (
        "is not-run"
        in build_overview(
            [now], baseline=make_run(make_result("ort-cpu"), make_result("vulkan"))
        ).failure_messages[0]
    )


JOB_STRATEGY = st.builds(
    lambda verdicts, job, finished: make_run(
        *(make_result(name, verdict=verdict) for name, verdict in verdicts.items()),
        job=job,
        finished=finished,
    ),
    st.dictionaries(st.sampled_from(["a", "b", "a [x]"]), st.sampled_from(VERDICTS)),
    st.sampled_from(["", "x", "y"]),
    st.booleans(),
)


@settings(derandomize=True, deadline=None, max_examples=150)
@given(st.lists(JOB_STRATEGY, min_size=1, max_size=4), st.integers(1, 4))
def test_incremental_merge_equals_single_merge(jobs, split_index):
    merged = merge_jobs(split_jobs(jobs))
    assert merge_jobs(split_jobs([merge_jobs(split_jobs(jobs[:split_index])), *jobs[split_index:]])) == merged
    assert bool(list_run_failures(merged)) == any(map(list_run_failures, jobs))
    assert len({(result.backend, result.id) for result in merged.results}) == len(merged.results)


def test_real_time_factor_sums_correct_true_width_stages():
    def make_stage_result(name, time_ms, verdict="pass", has_true_widths=True, **fields):
        return make_result(
            "a",
            None,
            verdict,
            stage=name,
            time_ms=time_ms,
            audio_ms=80.0,
            has_true_widths=has_true_widths,
            **fields,
        )

    job = make_run(
        make_stage_result("talker_step", 8.0),
        make_stage_result("talker_step", 1.0, "wrong", weight_type="f16"),
        make_stage_result("vocoder", 16.0),
        make_stage_result("code_predictor", 1.0, has_true_widths=False),
    )
    factor = build_overview([job]).cards[0].real_time_factor
    assert factor.value == pytest.approx(0.3)
    assert "code_predictor" not in factor.description


def test_junit_has_each_case_with_its_verdict(tmp_path):
    write_report([make_detailed_run()], tmp_path)
    suite = ElementTree.parse(tmp_path / "junit.xml").find("testsuite[@name='ggml-cuda']")
    assert [suite.get(name) for name in ("tests", "failures", "skipped")] == ["6", "3", "1"]
    assert "assert failed" in suite.find("testcase/failure[@type='crash']").text


@pytest.mark.parametrize(
    ("is_required", "is_expected", "expected_tag"),
    [(True, False, "failure"), (True, True, "skipped"), (False, False, "skipped")],
)
def test_unsupported_case_fails_in_every_output_only_if_required(
    tmp_path, is_required, is_expected, expected_tag
):
    unsupported = make_result("a", "gelu", "unsupported", expected=is_expected)
    job = make_run(make_result("a"), unsupported, backends=[BackendInfo(name="a", required=is_required)])
    is_failure = expected_tag == "failure"
    assert bool(list_run_failures(job)) == is_failure

    write_report([job], tmp_path)
    test_case = ElementTree.parse(tmp_path / "junit.xml").find(f".//testcase[@name='{unsupported.id}']")
    assert [child.tag for child in test_case] == [expected_tag]
    assert ('class="cell fail"' in (tmp_path / "index.html").read_text("utf-8")) == is_failure
    assert (
        f"| unsupported | `{unsupported.id}`" in (tmp_path / "summary.md").read_text("utf-8")
    ) == is_failure


def test_every_verdict_has_a_phrase():
    assert tuple(VERDICT_PHRASES) == VERDICTS


def test_markup_is_escaped_in_junit_and_the_terminal(tmp_path, capsys):
    run_report(save_run(tmp_path / "a.json", make_markup_run()), "--out", tmp_path)
    case = ElementTree.parse(tmp_path / "junit.xml").find("testsuite/testcase")
    assert case.get("name") == MARKUP_TEXT.replace("\x1b", "\ufffd")
    printed = capsys.readouterr().out
    assert "\x1b" not in printed
    assert all(line.startswith("report: ") for line in printed.splitlines()[:-1])


def parse_summary(job):
    page = ElementTree.fromstring(f"<p>{MARKDOWN.render(render_summary(build_overview([job])))}</p>")
    return [node.tag for node in page.iter()], "".join(page.itertext())


def test_markup_is_escaped_in_markdown():
    tags, text = parse_summary(make_markup_run())
    assert not {"a", "img", "script", "em", "pre", "h1"} & set(tags)
    assert text.count(MARKUP_TEXT.splitlines()[0]) > 10


@settings(derandomize=True, deadline=None, max_examples=100)
@given(st.text("ab1 \n\\`*_[]()<>&|~#!-+=.:;", min_size=1, max_size=12).filter(str.strip))
def test_arbitrary_text_preserves_the_markdown_structure(text):
    def make_job(value):
        return make_run(
            make_result("x", verdict="crash", id=value, message=value, replay=value),
            device=value,
            problems=[value],
        )

    tags, rendered_text = parse_summary(make_job(text))
    assert tags == parse_summary(make_job("plain"))[0]
    assert rendered_text.count(" ".join(text.split())) >= 5


def test_summary_redacts_user_host_and_home_directory(monkeypatch):
    monkeypatch.setattr(socket, "gethostname", lambda: "rig-7.example.invalid")
    crash = make_result(
        "ggml-cuda@old",
        verdict="crash",
        message=r"kestrel@rig-7: /Users/heron/a.c:12, C:\Users\Grey Plover\ggml.dll, /mnt/nfs/home/ibis/x",
        replay="ttsconform run --ggml-lib /home/kestrel/build",
        output="on otherhost",
    )
    summary = render_summary(build_overview([make_run(crash)]))
    for private in ("kestrel", "rig-7", "heron", "Plover", "ibis", "/home", "otherhost"):
        assert private not in summary
    assert "--ggml-lib ~/build" in summary
    assert "ggml-cuda@old" in summary


def test_summary_of_many_failures_fits_a_github_comment():
    crashes = [
        make_result(f"b{backend_index}", verdict="crash", node_name=str(node_index), message="x" * 5000)
        for backend_index in range(8)
        for node_index in range(200)
    ]
    assert len(render_summary(build_overview([make_run(*crashes)]))) < 65_536
