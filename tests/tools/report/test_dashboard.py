"""The dashboard, tested in Chromium."""

import random
import re
import subprocess
import sys

import pytest
from helpers.report_samples import (
    MARKUP_TEXT,
    make_detailed_run,
    make_markup_run,
    make_result,
    make_run,
    make_sine_audio,
    save_run,
)

from ttsconform.fixtures.errors import InputError
from ttsconform.suites.results.schema import Accuracy, SweepPoint
from ttsconform.tools.report import write_report

playwright = pytest.importorskip("playwright.sync_api")
screenshot = pytest.importorskip("ttsconform.tools.report.screenshot")
expect = playwright.expect


@pytest.fixture(scope="module")
def browser():
    with playwright.sync_playwright() as driver:
        try:
            yield screenshot.launch_chromium(driver)
        except InputError as error:
            pytest.skip(str(error))


@pytest.fixture
def open_dashboard(browser, tmp_path):
    """Yield a function that opens a report. Any console error, alert or network request fails the test."""
    errors = []
    contexts = []
    url = (tmp_path / "index.html").as_uri()

    def record_console_error(message):
        if message.type == "error":
            errors.append(message.text)

    def record_external_request(request):
        if not request.url.startswith((url, "blob:", "data:")):
            errors.append(request.url)

    def open_dashboard(*runs, baseline=None, fragment="", **options):
        write_report(runs, tmp_path, baseline)
        contexts.append(browser.new_context(offline=True, **options))
        page = contexts[-1].new_page()
        page.on("console", record_console_error)
        page.on("pageerror", lambda error: errors.append(error))
        page.on("dialog", lambda dialog: errors.append(dialog.message))
        page.on("request", record_external_request)
        page.goto(url + fragment)
        if options.get("java_script_enabled", True):
            page.wait_for_selector("body[data-ready]")
        return page

    yield open_dashboard
    for context in contexts:
        context.close()
    assert not errors


def locate_visible_ops(page):
    return page.locator("#matrix tbody:not([hidden]) button b")


def build_case_fragment(case_id, backend="ggml-cuda"):
    return f"#case={case_id}&on={backend}"


def test_cards_and_matrix_render_without_javascript(open_dashboard):
    page = open_dashboard(make_detailed_run(), java_script_enabled=False)
    expect(page.locator("h1")).to_contain_text("Red: 1 of 2 backends passed")
    expect(page.locator(".card .state")).to_have_text(["✕ Failed", "✓ Passed"])
    expect(page.locator(".card").first).to_contain_text("conv1d in vocoder crashes")
    expect(page.locator(".card").last).to_contain_text("trained weights: piper; seeded weights: qwen")
    expect(page.locator(".card").last).to_contain_text("0.05")
    assert locate_visible_ops(page).all_inner_texts()[:3] == ["conv1d", "attention", "conv_transpose1d"]


def test_card_links_to_its_worst_case_and_history_closes_it(open_dashboard):
    page = open_dashboard(make_detailed_run(), permissions=["clipboard-read", "clipboard-write"])
    page.get_by_text("conv1d in vocoder crashes").click()
    expect(page.locator("#output")).to_have_text("assert failed")
    page.get_by_role("button", name="Copy").click()
    expect(page.get_by_role("button", name="Copied")).to_be_visible()
    assert page.evaluate("navigator.clipboard.readText()") == "ttsconform run -k x"
    page.reload()
    expect(page.locator("#case-title")).to_have_text("conv1d in vocoder crashes")
    page.go_back()
    expect(page.locator("dialog")).to_be_hidden()


def test_filters_combine_and_persist_in_the_url(open_dashboard):
    page = open_dashboard(make_detailed_run())
    page.select_option("[name=verdict]", "any-fail")
    expect(locate_visible_ops(page)).to_have_text(["conv1d", "attention", "conv_transpose1d"])
    page.select_option("[name=stage]", "vocoder")
    page.fill("[name=q]", "sigabrt CONV")
    expect(locate_visible_ops(page)).to_have_text(["conv1d"])
    page.reload()
    expect(page.locator("#matches")).to_have_text("1 of 13 results match.")
    expect(page.locator("[name=q]")).to_have_value("sigabrt CONV")
    page.get_by_text("Clear filters").click()
    expect(locate_visible_ops(page)).to_have_count(7)
    page.select_option("[name=model]", "piper")
    expect(page.locator("#matrix tbody:not([hidden]) tr:first-child td")).to_have_text(
        ["no case", "✓ pass 1/1"]
    )
    page.locator(".counts a.skip").click()
    expect(locate_visible_ops(page)).to_have_text(["snake"])


def test_keyboard_opens_a_case_and_restores_focus(open_dashboard):
    page = open_dashboard(make_detailed_run())
    page.focus("[name=q]")
    for key in ("Tab", "Enter", "Tab", "Tab", "Tab", "Enter"):
        page.keyboard.press(key)
    expect(page.locator("#case-title")).to_have_text("conv1d in vocoder crashes")
    page.keyboard.press("Escape")
    expect(page).not_to_have_url(re.compile("case="))
    expect(page.locator(".case-row a").first).to_be_focused()


def test_wrong_case_shows_its_error_and_error_map(open_dashboard):
    page = open_dashboard(
        make_detailed_run(), fragment=build_case_fragment("qwen/prefill/attention/a/replay/f32")
    )
    for text in ("only the tail", "Worst element: 40", "12 of 4,096"):
        expect(page.locator("dialog")).to_contain_text(text)
    assert page.locator(".map .fail").evaluate_all(
        "cells => cells.map(c => [c.x, c.y].map(v => v.baseVal.value))"
    ) == [[2, 0]]


def test_sweep_chart_draws_the_prediction_above_the_watchdog(open_dashboard):
    page = open_dashboard(
        make_detailed_run(), fragment=build_case_fragment("qwen/vocoder/conv_transpose1d/a/ladder/f32")
    )
    names = ["predicted, not run", "watchdog", "measured", "ceiling"]
    top_edges = [
        page.locator(f"[data-series='{name}']").evaluate("node => node.getBBox().y") for name in names
    ]
    assert top_edges == sorted(top_edges)
    # 190 ms against 2 ms, at the greatest length that both measured.
    expect(page.locator("dialog")).to_contain_text(re.compile(r"95. vulkan"))


def test_stage_view_compares_backends(open_dashboard):
    page = open_dashboard(make_detailed_run(), fragment="#view=stages&model=qwen&stage=prefill")
    page.select_option("#stages [name=stage]", "vocoder")
    stage_table = page.locator("#stages table").nth(0)
    op_table = page.locator("#stages table").nth(1)
    expect(stage_table.locator("tbody tr").first.locator("> *")).to_have_text(
        ["vulkan", "✓ pass", "4 ms", "0.05", "16 ms", "40 ms", ""]
    )
    expect(op_table.locator("tbody tr").first.locator("> *")).to_contain_text(
        ["linear", "12 ms 100% · 4", "3 ms 75%"]
    )
    expect(page.locator("#stages [data-series] circle")).to_have_count(4)


def test_op_times_use_one_sweep_length_and_show_untimed_ops(open_dashboard):
    def make_sweep(backend, op, *times, verdict="pass", **fields):
        sweep_points = [
            SweepPoint(length, "measured", time) for length, time in zip((1, 7, 59), times, strict=False)
        ]
        return make_result(backend, op, verdict, kind="ladder", sweep_points=sweep_points, **fields)

    job = make_run(
        make_sweep("a", "conv1d", 1.0, 6.0, 50.0, call_count=3),
        make_sweep("a", "snake", 1.0, 2.0),
        make_sweep("b", "conv1d", verdict="would-hang"),
    )
    page = open_dashboard(job, fragment="#view=stages")
    expect(page.locator(".op-times td")).to_have_text(
        ["✕ would-hang not timed", "18 ms 90%", "no case", "2 ms 10%"]
    )
    page.get_by_label("Ops at length").select_option("59")
    expect(page.locator(".op-times td").nth(1)).to_contain_text("150 ms")


def test_trained_audio_plays_and_seeded_audio_is_only_drawn(open_dashboard):
    page = open_dashboard(
        make_detailed_run(), fragment=build_case_fragment("piper/vocoder/stage/a/replay/f32", "vulkan")
    )
    expect(page.locator(".track").last).to_contain_text("peak 0.25")
    canvas = page.locator("canvas").first
    waveform = canvas.evaluate("node => node.toDataURL()")
    page.get_by_label("Show as").select_option("Spectrogram")
    assert canvas.evaluate("node => node.toDataURL()") != waveform
    page.locator("#case-title").click()
    assert (
        page.locator("audio").nth(1).evaluate("async node => { await node.play(); return node.duration }")
        == 1
    )
    page.goto(page.url.split("#")[0] + build_case_fragment("qwen/vocoder/stage/a/replay/f32"))
    expect(page.locator("dialog")).to_contain_text("no speech to play")
    expect(page.locator("audio")).to_have_count(0)


def test_baseline_view_lists_changes(open_dashboard):
    before = make_run(
        make_result("a", "gelu"),
        make_result("a", "rope", "hang"),
        make_result("a", "add", time_ms=5.0),
        make_result("a", "snake"),
    )
    after = make_run(
        make_result("a", "gelu", "wrong"), make_result("a", "rope"), make_result("a", "add", time_ms=50.0)
    )
    page = open_dashboard(after, baseline=before)
    page.get_by_role("link", name="Against the baseline").click()
    expected_changes = ["pass → wrong", "pass → no result", "5 ms → 50 ms", "hang → pass"]
    expect(page.locator("#changes td:last-child")).to_have_text(expected_changes)
    page.locator("#changes a").first.click()
    expect(page.locator("#case-title")).to_have_text("gelu in vocoder gives wrong values")


def test_unfinished_job_shows_its_running_case(open_dashboard):
    page = open_dashboard(
        make_run(make_result("a"), finished=False, running=[("a", "the/case")]),
        fragment=build_case_fragment("the/case", "a"),
    )
    expect(page.locator("#case-title")).to_have_text("This report has no such case")
    expect(page.locator(".card.fail")).to_contain_text("Stopped in the/case")


def test_empty_report_is_red_in_every_view(open_dashboard):
    page = open_dashboard(make_run(), fragment="#view=stages")
    expect(page.locator("h1")).to_contain_text("Red")
    expect(page.locator("#stages")).to_contain_text("Nothing")


def test_markup_is_escaped(open_dashboard):
    page = open_dashboard(make_markup_run())
    assert page.locator(".card dd").first.text_content() == MARKUP_TEXT
    page.locator(".finding a").click()
    assert page.locator("#output").text_content() == MARKUP_TEXT
    expect(page.locator("img")).to_have_count(0)
    expect(page.locator("script")).to_have_count(2)


def test_theme_toggles_and_views_fit_a_narrow_viewport(open_dashboard):
    page = open_dashboard(make_detailed_run(), viewport={"width": 360, "height": 740}, color_scheme="dark")
    expect(page.locator("body")).to_have_css("background-color", "rgb(15, 18, 23)")
    page.get_by_role("button", name="Theme").click()
    expect(page.locator("body")).to_have_css("background-color", "rgb(246, 247, 249)")
    for fragment in (
        "#view=matrix",
        "#view=stages&model=qwen&stage=vocoder",
        build_case_fragment("qwen/vocoder/stage/a/replay/f32"),
    ):
        page.goto(page.url.split("#")[0] + fragment)
        page.reload()
        page.wait_for_selector("body[data-ready]")
        widths = page.locator("html, dialog").evaluate_all("nodes => nodes.map(node => node.scrollWidth)")
        assert max(widths) <= 360


def make_large_run():
    """Build 20,000 results with random values. A tenth are wrong, with error maps; 100 have audio."""
    next_random = random.Random(0).random
    results = []
    for result_index in range(20_000):
        case_index = result_index // 10
        is_wrong = next_random() < 0.1
        grid = [[next_random() * 2 for _ in range(32)] for _ in range(8)] if is_wrong else []
        lengths = (1, 7, 59, 300) if case_index % 4 == 0 else ()
        results.append(
            make_result(
                f"backend-{result_index % 10}",
                f"op{case_index % 19}",
                "wrong" if is_wrong else "pass",
                model=f"model-{case_index % 5}",
                stage=f"stage-{case_index % 4}",
                node_name=f"layers.{case_index}.",
                time_ms=next_random(),
                cold_ms=next_random(),
                ceiling_ms=next_random(),
                message=f"{next_random():.3} of its limit",
                replay=f"ttsconform run --backend backend-{result_index % 10} -k layers.{case_index}",
                accuracy=Accuracy(next_random(), next_random(), 4096, map=grid),
                sweep_points=[
                    SweepPoint(length, "measured", next_random(), next_random(), next_random())
                    for length in lengths
                ],
                audio=make_sine_audio(frequency_hz=100 + next_random()) if result_index < 100 else None,
            )
        )
    return make_run(*results)


def test_20000_results_fit_in_10_mb_and_are_searchable(open_dashboard, tmp_path):
    page = open_dashboard(make_large_run())
    assert (tmp_path / "index.html").stat().st_size < 10_000_000
    page.fill("[name=q]", "layers.1999.")
    expect(page.locator("#matches")).to_have_text("10 of 20,000 results match.")
    expect(page.locator(".case-row a")).to_have_count(10)


def test_screenshot_command_writes_a_png(browser, tmp_path):
    save_run(tmp_path / "results/card.json", make_detailed_run())
    arguments = [tmp_path / "results", "--out", tmp_path / "out", "--image", tmp_path / "page.png"]
    subprocess.run([sys.executable, "-m", screenshot.__name__, *arguments], check=True)
    assert (tmp_path / "page.png").read_bytes().startswith(b"\x89PNG")
