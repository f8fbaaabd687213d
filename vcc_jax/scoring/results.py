"""The keys of scored results. They are plain dictionaries, so that JSON holds them as they are."""

from typing import NotRequired, TypedDict


class Estimate(TypedDict):
    """A number and its 95% interval."""

    value: float | None
    low: float | None
    high: float | None
    method: NotRequired[str]  # How the interval was made.
    reason: NotRequired[str]  # Why there is none.
    n: NotRequired[int]  # For a score of maps: how many cases have one.
    sd: NotRequired[float | None]  # In a comparison: the standard deviation over seeds.


# The scores of always answering the commonest class. "class" cannot be the name of a field.
Majority = TypedDict("Majority", {"class": str, "metrics": dict[str, float | None]})


class ScoredCases(TypedDict):
    n: int
    patients: int
    classes: list[str]
    positive_class: str | None
    threshold: float | None
    # The rule that chose the thresholds. Where formats 1 and 2 lack it, the confusion matrix uses none.
    operating_point: NotRequired[str]
    metrics: dict[str, Estimate]
    confusion_matrix: list[list[int]]  # A row for each true class.
    majority: Majority | None
    notes: list[str]
    # Only of a multi-label task, whose own confusion matrix is empty: each finding as "absent" and "present".
    findings: NotRequired[dict[str, "ScoredCases"]]


class EvaluationResult(ScoredCases):
    """What `evaluate` returns, and evaluation.json holds."""

    by: dict[str, dict[str, ScoredCases]]  # For each column, the scores of each of its values.
    task: NotRequired[str]  # Its kind. Version 0.1.0 stored neither this nor the next.
    own_metrics: NotRequired[list[str]]  # Those of "metrics" that the config defines.
    shortcut: NotRequired[str | None]  # The column that robust AUC is scored by.
    simulated_gaze: NotRequired[bool]
    members: NotRequired[list[str]]  # Only of an ensemble: the names of its runs' folders.
    bit_depth: int | None
    grad_cam_cells: list[int] | None  # The height and width of the Grad-CAM that was scored.
    split: str
    gaze: bool
    checkpoint: str
    overrides: list[str]
    own_data: bool
    step: int
    checksum: str | None  # Of the weights.
    data: str  # A fingerprint of the data set.
