"""Everything that is wrong with a data folder, gathered so that it can be told at once."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from vcc_jax.errors import UserError

_SHOWN = 25


@dataclass
class Problems:
    errors: list[str] = field(default_factory=list)  # These stop training.
    warnings: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)  # Decisions that the user should see.

    @contextmanager
    def collecting(self) -> Iterator[None]:
        """Records a user's mistake in the block, and carries on after it."""
        try:
            yield
        except UserError as error:
            self.errors.append(str(error))

    def add(self, other: "Problems") -> None:
        self.errors += other.errors
        self.warnings += other.warnings
        self.notes += other.notes

    def stop_on_errors(self, data: Path) -> None:
        if len(self.errors) == 1:
            raise UserError(self.errors[0])
        if self.errors:
            lines = [f"{data} has {len(self.errors):,} problems:", *self.errors[:_SHOWN]]
            if len(self.errors) > _SHOWN:
                lines.append(f"`vcc data check` lists the other {len(self.errors) - _SHOWN:,}.")
            raise UserError("\n  ".join(lines))
