"""The conditions under which the studies of gaze compare their methods."""

from typing import TYPE_CHECKING

from vcc_jax import Condition

if TYPE_CHECKING:
    from vcc_jax.records.dataset import Dataset

FEW = 100


def _is_small(data: "Dataset") -> str | None:
    cases = len(data.indices("train"))
    return f"there are only {cases} training cases" if cases <= FEW else None


FEW_LABELS = Condition({"train.cases": FEW}, unless=_is_small)
WITH_MARKER = Condition({"data.marker": 0.95}, "robust_auc")
FEW_WITH_MARKER = Condition({**FEW_LABELS.overrides, **WITH_MARKER.overrides}, "robust_auc", unless=_is_small)
