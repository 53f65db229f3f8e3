"""Builds a dashboard and takes a screenshot of it, for the README. Needs the extra `dev`."""

import argparse
import shutil
import sys
from pathlib import Path

from playwright.sync_api import Browser, Playwright, sync_playwright

from ttsconform.fixtures.errors import InputError
from ttsconform.suites.results.file_names import DASHBOARD_FILE_NAME
from ttsconform.tools.report import command

WIDTH_PIXELS = 1440
VIEWPORT_HEIGHT_PIXELS = 900
MATRIX_HEIGHT_PIXELS = 440


def launch_chromium(playwright: Playwright) -> Browser:
    """Launch the system's Chromium, or else Playwright's. Raises `InputError` if neither is installed."""
    executable = shutil.which("chromium") or playwright.chromium.executable_path
    if not Path(executable).exists():
        raise InputError("Chromium is needed: install it, or run `playwright install chromium`")
    return playwright.chromium.launch(executable_path=executable)


def take_screenshot(dashboard_path: Path, image_path: Path) -> None:
    """Save an image of the dashboard's cards and of the first rows of its matrix."""
    with sync_playwright() as playwright:
        browser = launch_chromium(playwright)
        page = browser.new_page(viewport={"width": WIDTH_PIXELS, "height": VIEWPORT_HEIGHT_PIXELS})
        page.goto(dashboard_path.resolve().as_uri())
        page.wait_for_selector("body[data-ready]")
        height = page.evaluate("document.querySelector('#matrix').offsetTop") + MATRIX_HEIGHT_PIXELS
        page.screenshot(
            path=image_path, full_page=True, clip={"x": 0, "y": 0, "width": WIDTH_PIXELS, "height": height}
        )


def main() -> None:
    """Run `ttsconform report` with the command line's arguments, and save the screenshot to `--image`."""
    parser = argparse.ArgumentParser(description=__doc__)
    command.add_arguments(parser)
    parser.add_argument("--image", type=Path, required=True, metavar="PNG")
    arguments = parser.parse_args()
    try:
        command.main(arguments)  # the exit status is ignored: a red dashboard is captured too
        take_screenshot(arguments.out / DASHBOARD_FILE_NAME, arguments.image)
    except InputError as error:
        print(error, file=sys.stderr)
        sys.exit(2)


if __name__ == "__main__":
    main()
