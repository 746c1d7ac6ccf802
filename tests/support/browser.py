"""Debian's Chromium, driven by Playwright."""

import shutil
from contextlib import closing, contextmanager

from playwright.sync_api import sync_playwright


@contextmanager
def open_chromium():
    executable_path = shutil.which("chromium")
    assert executable_path, "The console's tests need Debian's chromium package."
    with (
        sync_playwright() as playwright,
        closing(
            playwright.chromium.launch(executable_path=executable_path, args=["--disable-gpu"])
        ) as browser,
    ):
        yield browser
