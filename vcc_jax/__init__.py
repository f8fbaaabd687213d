"""Gaze-guided medical image classification in JAX."""

import importlib
from typing import Any

# Resolved on first use, so that importing the package does not import JAX.
_PUBLIC = {
    "UserError": "vcc_jax.errors",
    "compare": "vcc_jax.evaluation.comparison.compare",
    "compare_groups": "vcc_jax.evaluation.comparison.compare",
    "convert_gaze": "vcc_jax.cases.gaze_import",
    "Station": "vcc_jax.station.server",
    "Batch": "vcc_jax.batches.batch",
    "Context": "vcc_jax.layers.context",
    "Model": "vcc_jax.models.base",
    "Term": "vcc_jax.losses.term",
    "base_config": "vcc_jax.configuration.defaults",
    "stage": "vcc_jax.configuration.defaults",
    "term": "vcc_jax.configuration.defaults",
    "train": "vcc_jax.training.launch",
    "sweep": "vcc_jax.sweeps.launch",
    "list_trials": "vcc_jax.sweeps.launch",
    "read_sweep": "vcc_jax.sweeps.results",
    "Range": "vcc_jax.sweeps.study",
    "Study": "vcc_jax.sweeps.study",
    "Variant": "vcc_jax.sweeps.study",
    "load": "vcc_jax.inference.predictor",
    "Prediction": "vcc_jax.inference.predictor",
    "Failure": "vcc_jax.inference.predictor",
    "evaluate": "vcc_jax.inference.evaluation",
    "explain": "vcc_jax.figures.explain",
    "export": "vcc_jax.inference.export",
    "report": "vcc_jax.figures.report.page",
    "import_torch": "vcc_jax.inference.torch_import",
    "demo": "vcc_jax.demonstration",
    "bench_scaling": "vcc_jax.benchmark.scaling",
    "join_hosts": "vcc_jax.runtime.hosts",
    "bench": "vcc_jax.benchmark.measure",
    "check_data": "vcc_jax.cases.check_report",
    "open_dataset": "vcc_jax.records.dataset",
    "preview_image": "vcc_jax.records.preview",
    "read_image": "vcc_jax.imaging.reading",
    "get_config": "vcc_jax.resolution.loading",
    "small_overrides": "vcc_jax.resolution.small",
    "list_configs": "vcc_jax.resolution.loading",
    "make_synthetic": "vcc_jax.cases.synthetic.folder",
}

__all__ = sorted(_PUBLIC)


def __getattr__(name: str) -> Any:
    if name not in _PUBLIC:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(_PUBLIC[name]), name)


def __dir__() -> list[str]:
    return __all__
