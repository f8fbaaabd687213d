import pytest
from support.sweeps import Trivial

import vcc_jax


@pytest.fixture
def sweep(tmp_path, monkeypatch):
    """Runs a study with the trivial objective, by default in this process and without its plots."""
    monkeypatch.setattr("vcc_jax.sweeps.plots.draw_plots", lambda *_: {})

    def run(study, **options):
        defaults = {"data": tmp_path / "data", "out": tmp_path / "out", "workers": 0, "objective": Trivial()}
        return vcc_jax.sweep(study, **defaults | options)

    return run
