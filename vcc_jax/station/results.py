"""The keys of what `summarise_readings` returns. They are plain dictionaries, as JSON holds them."""

from typing import TypedDict

from vcc_jax.evaluation.comparison.results import Test
from vcc_jax.scoring.results import Estimate


class WithModel(TypedDict):
    """A reader's accuracy on the images with a known label that they answered before and after the model."""

    images: int
    before: Estimate
    after: Estimate
    change: Estimate
    corrected: int  # Answers that went from wrong to right.
    spoiled: int  # Answers that went from right to wrong.
    mcnemar: Test
    model: Estimate  # Of its prediction with the trace where that was shown, else from the image alone.


class ReaderSummary(TypedDict):
    reader: str
    read: int  # First answers, with those that are withdrawn.
    reviewed: int  # Answers after the model.
    undone: int
    withdrawn: int
    is_withdrawn: bool
    seconds: float  # Until the first answers, without pauses.
    median_seconds: float
    accuracy: Estimate | None  # Of the first answers, where the data has a label.
    with_model: WithModel | None


class Agreement(TypedDict):
    readers: list[str]
    finding: str | None  # Only of a multi-label study.
    images: int  # Those that two or more of these readers have read.
    observed: float  # The share of an image's pairs of answers that are equal, averaged over the images.
    statistic: str  # Whose kappa it is, and its weights.
    kappa: Estimate


class Dispute(TypedDict):
    id: str
    answers: dict[str, str]  # By reader.
    majority: str | None
    is_tie: bool  # In a multi-label study: on any finding.
    known: str | None


class WithdrawnReading(TypedDict):
    reader: str
    id: str


class ReadingsSummary(TypedDict):
    task: str
    classes: list[str]
    images: int | None  # None for a folder of format 1 that no station has opened since.
    readers: list[ReaderSummary]
    agreement: list[Agreement]  # Among all readers: one entry, or one for each finding.
    pairs: list[Agreement]
    gaze_agreement: Estimate | None  # The CC of each reader's map with the others', over `n` images.
    disputed: list[Dispute]
    withdrawn: list[WithdrawnReading]
    unreadable: list[str]  # Ids.
    notes: list[str]
