"""What readers are asked: one class, one grade, or any number of findings."""

from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np

from vcc_jax.cases.label_names import label_key, spelling
from vcc_jax.errors import UserError, some
from vcc_jax.tasks.choice import TASKS
from vcc_jax.tasks.multi_label import NO_FINDING, MultiLabel
from vcc_jax.tasks.ordinal import Ordinal
from vcc_jax.tasks.single_label import SingleLabel
from vcc_jax.tasks.task import Task

MAX_CLASSES = 50
JOINER = "|"
ABSENT, PRESENT = "0", "1"

# An answer as a table holds it: the one class, or "0" or "1" for each finding. An empty cell is unknown.
Cells: TypeAlias = Sequence[str]


@dataclass(frozen=True)
class Question:
    """An answer is a text: a class, findings as in "edema|mass", or "none"."""

    classes: tuple[str, ...]
    kind: str = SingleLabel.kind

    @classmethod
    def checked(cls, classes: Iterable[str], kind: str) -> "Question":
        question = cls(tuple(map(spelling, classes)), kind)
        names, keys = question.classes, set(map(label_key, question.classes))
        if len(keys - {""}) < len(names) or not 2 <= len(names) <= MAX_CLASSES:
            raise UserError(
                f"Readers need 2 to {MAX_CLASSES} different classes or findings to choose from, not "
                f"{some(map(repr, names))}. Name them, as in --classes normal,abnormal."
            )
        if question.is_multi_label and (NO_FINDING in keys or JOINER in "".join(names)):
            raise UserError(f"A finding cannot be called {NO_FINDING!r}, or have {JOINER} in its name.")
        return question

    @classmethod
    def of_grades(cls, grades: Collection[str]) -> "Question":
        """Numbers show their own order."""
        try:
            in_order = sorted(grades, key=lambda grade: float(grade.replace(",", ".")))
        except ValueError:
            raise UserError(
                f"--ordinal needs the order of the grades ({some(grades)}). "
                "List them from the lowest to the highest in --classes."
            ) from None
        return cls.checked(in_order, Ordinal.kind)

    def __str__(self) -> str:
        noun = {SingleLabel.kind: "classes", Ordinal.kind: "grades", MultiLabel.kind: "findings"}[self.kind]
        return f"the {noun} {some(self.classes)}"

    @property
    def task(self) -> Task:
        return TASKS[self.kind](self.classes)

    @property
    def is_multi_label(self) -> bool:
        return TASKS[self.kind].is_multi_label

    @property
    def is_ordered(self) -> bool:
        return TASKS[self.kind].is_ordered

    @property
    def unknown(self) -> Cells:
        return [""] * len(self.classes) if self.is_multi_label else [""]

    def has_the_answers_of(self, other: "Question") -> bool:
        return set(self.classes) == set(other.classes) and self.is_multi_label == other.is_multi_label

    def read_answer(self, given: object) -> str:
        """Checks what a page sent, and puts findings in the study's order."""
        if isinstance(given, str):
            if not self.is_multi_label and given in self.classes:
                return given
            if self.is_multi_label and (given == NO_FINDING or set(given.split(JOINER)) <= set(self.classes)):
                return self.answer_of(self.cells_of(given))
        raise UserError("That is not one of this study's answers.")

    def cells_of(self, answer: str) -> Cells:
        if not self.is_multi_label:
            return [answer]
        named = answer.split(JOINER)
        return [PRESENT if name in named else ABSENT for name in self.classes]

    def answer_of(self, cells: Cells) -> str:
        """Empty if nothing is known."""
        if not self.is_multi_label or not any(cells):
            return cells[0]
        present = (name for name, cell in zip(self.classes, cells, strict=True) if cell == PRESENT)
        return JOINER.join(present) or NO_FINDING

    def majority(self, answers: Iterable[str]) -> Cells:
        """Each finding has a vote of its own. A tie is unknown."""
        return [_commonest(votes) for votes in zip(*map(self.cells_of, answers), strict=True)]

    def is_right(self, answer: str, known: Cells) -> bool:
        return all(truth in ("", cell) for cell, truth in zip(self.cells_of(answer), known, strict=True))

    def model_answer(self, label: str, probabilities: Mapping[str, float]) -> str:
        """A prediction, written as a reader's answer is."""
        if not self.is_multi_label:
            return label
        decided = self.task.decide(np.array([probabilities[name] for name in self.classes]))
        return self.answer_of(list(map(str, decided)))


def _commonest(votes: Sequence[str]) -> str:
    (first, most), *others = Counter(votes).most_common(2)
    is_tie = any(count == most for _, count in others)
    return "" if is_tie else first


def asked_question(
    classes: Sequence[str] | None, findings: Sequence[str] | None, ordinal: bool, usual: Question | None
) -> Question | None:
    """What the options ask. `usual` is the question with which reading began, or else the run's.

    None leaves it to the data's labels.
    """
    if findings and (classes or ordinal):
        raise UserError("--findings lets readers choose several answers: leave out --classes and --ordinal.")
    if findings:
        asked = Question.checked(findings, MultiLabel.kind)
        return usual if usual and usual.has_the_answers_of(asked) else asked
    if classes:
        asked = Question.checked(classes, Ordinal.kind if ordinal else SingleLabel.kind)
        if usual and usual.kind != SingleLabel.kind and set(usual.classes) == set(asked.classes):
            return asked if ordinal else usual
        return asked
    if usual and ordinal and not usual.is_ordered:
        return Question.of_grades(usual.classes)
    return usual
