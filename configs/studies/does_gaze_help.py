"""Does gaze help on this data? `dense_gaze` with its images' own gaze, against no gaze and against controls.

Every arm has the same frozen backbone, splits, seeds and schedule. The preset's pooling was chosen for training
with gaze, so the arm without gaze may also take a sharper one, if that scores better on validation.
"""

from typing import TYPE_CHECKING

from _gaze_conditions import FEW, FEW_LABELS, FEW_WITH_MARKER, WITH_MARKER
from _gaze_verdict import MASKS, MEAN_MAP, NO_GAZE, OTHER_GAZE, OWN_GAZE, verdict

from vcc_jax import Condition, Study, Variant

if TYPE_CHECKING:
    from vcc_jax.records.dataset import Dataset


def lacks_masks(data: "Dataset") -> str | None:
    return None if any(map(data.has_mask, data.indices("train"))) else "no training case has a mask"


def get_study() -> Study:
    methods = {
        NO_GAZE: Variant("dense_gaze", {"loss.gaze.weight": 0}, vary={"model.start": [-1.25, -8.0]}),
        OWN_GAZE: Variant("dense_gaze"),
        OTHER_GAZE: Variant("dense_gaze", {"train.gaze": "other"}),
        MEAN_MAP: Variant("dense_gaze", {"train.gaze": "mean"}),
        MASKS: Variant("dense_gaze", {"loss.gaze.target": "mask"}, unless=lacks_masks),
    }
    conditions = {
        "few labels": FEW_LABELS,
        "all labels": Condition(),
        "few labels and a marker": FEW_WITH_MARKER,
        "all labels and a marker": WITH_MARKER,
    }
    return Study(
        methods,
        conditions=conditions,
        seeds=range(5),
        baseline=OWN_GAZE,
        notes=[
            f"Few labels are {FEW} training cases, which each seed draws anew. Validation keeps all of its cases."
        ],
        verdict=verdict,
    )
