"""Which trials a worker trains together. It imports no JAX."""

import dataclasses
import math
from collections.abc import Callable, Hashable, Sequence
from typing import Self, TypeVar

from vcc_jax.errors import UserError

MAX_PACK = 256
USUAL_MOST = 16  # Beyond this, a larger pack gains little and delays every result.

Item = TypeVar("Item")

# What a trial has in common with others, closest first: its updates, its batches and its compiled step.
Ties = tuple[Hashable, Hashable, Hashable]


@dataclasses.dataclass(frozen=True)
class Packing:
    most: int
    is_asked_for: bool = False  # By `--pack`.

    @classmethod
    def of(cls, asked: int | None, trials: int, workers: int) -> Self:
        """By default the packs are of even sizes, and leave no worker idle."""
        if asked is not None:
            return cls(asked, is_asked_for=True)
        each = max(1, math.ceil(trials / max(1, workers)))
        return cls(math.ceil(each / math.ceil(each / USUAL_MOST)))

    def companions(
        self, first: Item, others: Sequence[Item], ties_of: Callable[[Item], Ties], has_spare_room: bool
    ) -> list[Item]:
        """Those of `others` that should train with `first`.

        The closest kin share the most work, so they come first. A CPU gains only from shared work. An
        accelerator `has_spare_room`, and would rather be full than share the work of two or three.
        """
        enough = min(self.most - 1, 3 if has_spare_room else 1)
        levels = 3 if has_spare_room or self.is_asked_for else 2
        kin: list[Item] = []
        for level, tie in enumerate(ties_of(first)[:levels]):
            if len(kin := [other for other in others if ties_of(other)[level] == tie]) >= enough:
                break
        return kin[: self.most - 1]


ALONE = Packing(1)


def check_pack(asked: int | None) -> None:
    if asked is not None and not 1 <= asked <= MAX_PACK:
        raise UserError(f"--pack must be from 1 to {MAX_PACK}.")
