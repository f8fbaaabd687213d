"""Headless Chromium, where it is installed."""

import contextlib
import shutil

import pytest

FLAGS = (
    "--disable-gpu --disable-quic --disable-background-networking --disable-component-update --disable-sync"
)


@contextlib.contextmanager
def chromium():
    program = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
    if not program:
        pytest.skip("no chromium is on PATH")
    with pytest.importorskip("playwright.sync_api").sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=FLAGS.split())
