import pytest
from support.sweeps import Trivial


@pytest.fixture
def sweep(tmp_path, monkeypatch):
    """Runs a study with a stand-in for training, by default in this process and without its plots."""
    monkeypatch.setattr("vcc_jax.sweeps.plots.draw_plots", lambda *_: {})

    def run(study, trainer=None, **options):
        defaults = {"data": tmp_path / "data", "out": tmp_path / "out", "workers": 0}
        return (trainer or Trivial()).sweep(study, **defaults | options)

    return run
