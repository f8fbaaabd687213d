"""The notes beside a checkpoint's arrays, which can be read without JAX."""

from pathlib import Path

from vcc_jax.errors import UserError
from vcc_jax.runs.formats import Stored, read_stored


def newest_checkpoint(slot: Path) -> Path | None:
    # Orbax gives a folder its final name last, so a half-written one is not a number.
    whole = [path for path in slot.glob("*") if path.name.isdecimal()]
    return max(whole, key=lambda path: int(path.name), default=None)


def read_notes(slot: Path) -> Stored | None:
    """Of the checkpoint in a folder such as RUN/checkpoints/best; None if there is none."""
    while (path := newest_checkpoint(slot)) is not None:
        try:
            return read_stored(path / "notes" / "metadata", "a checkpoint")
        except FileNotFoundError as error:
            if newest_checkpoint(slot) == path:  # Otherwise training has just replaced it.
                raise UserError(f"The checkpoint {path} is damaged: {error}") from error
    return None
