import importlib.metadata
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
        os.environ["JAX_COMPILATION_CACHE_DIR"] = str(Path(os.environ["VCC_CACHE"], "compiled"))
        os.environ["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0.3"
        # The same operations, compiled in a third of the time. Other releases may not know these flags.
        # models/test_golden.py sets each of them back to its default.
        if importlib.metadata.version("jaxlib").startswith("0.10."):
            os.environ.setdefault(
                "XLA_FLAGS", "--xla_cpu_use_fusion_emitters=false --xla_backend_optimization_level=0"
            )


@pytest.fixture(scope="session")
def shared():
    folder = ROOT.parent / "shared"
    if not (folder / "data").is_dir():
        pytest.skip("the real test data is not beside the checkout, in ../shared")
    return folder


@pytest.fixture(scope="session")
def tiny_run(tmp_path_factory):
    """The folder of a trained and evaluated run. Copy it before changing it."""
    from support.tiny import EXAMPLE_DATA, PRESET, TINY

    import vcc_jax

    run = vcc_jax.train(
        PRESET, data=EXAMPLE_DATA, out=tmp_path_factory.mktemp("tiny") / "run", overrides=TINY
    )
    vcc_jax.evaluate(run, data=EXAMPLE_DATA)
    return run.path
