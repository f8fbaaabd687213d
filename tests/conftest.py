import os
import tempfile
from pathlib import Path

import pytest
from hypothesis import settings

ROOT = Path(__file__).resolve().parents[1]

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=40)
settings.load_profile("seeded")


def pytest_configure(config):
    # Workers and subprocesses inherit one scratch cache: they share compilations and leave the user's alone.
    if not hasattr(config, "workerinput"):
        scratch = tempfile.TemporaryDirectory(prefix="vcc-test-cache-")
        config.add_cleanup(scratch.cleanup)
        os.environ["VCC_CACHE"] = os.environ.get("VCC_TEST_CACHE", scratch.name)


@pytest.fixture(scope="session")
def shared():
    folder = ROOT.parent / "shared"
    if not (folder / "data").is_dir():
        pytest.skip("the real test data is not beside the checkout, in ../shared")
    return folder
