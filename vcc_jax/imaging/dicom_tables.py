"""DICOM's lookup tables (PS3.3 C.11.1, C.11.2 and C.7.6.3.1.5), whose descriptors are often wrong."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pydicom
from jaxtyping import UInt16
from pydicom import pixels

from vcc_jax.imaging.decoded import Levels, quantise

_WORD = 1 << 16


@dataclass(frozen=True, eq=False)
class LookupTable:
    entries: UInt16[np.ndarray, " n"]
    first: int  # The value that the first entry stands for.
    stated_bits: int

    @classmethod
    def read(
        cls, descriptor: Sequence[int], data: bytes | Sequence[int], file: pydicom.Dataset, is_signed: bool
    ) -> "LookupTable":
        """`is_signed` says whether the values to look up can be negative."""
        count, first, bits = descriptor
        count = count % _WORD or _WORD
        if isinstance(data, bytes):
            order = "<" if file.file_meta.TransferSyntaxUID.is_little_endian else ">"
            words = np.frombuffer(data, f"{order}u2").astype("<u2")
        else:
            words = np.atleast_1d(data).astype("<u2")
        holds_two_a_word = count > 1 and len(words) == (count + 1) // 2
        entries = words.view(np.uint8) if holds_two_a_word else words
        if is_signed and first >= _WORD // 2:
            first -= _WORD
        return cls(entries[:count].astype(np.uint16), first, bits)

    @classmethod
    def first_of(cls, file: pydicom.Dataset, sequence: str, is_signed: bool) -> "LookupTable | None":
        items = file.get(sequence)
        if not items or items[0].get("LUTData") is None:
            return None
        return cls.read(items[0].LUTDescriptor, items[0].LUTData, file, is_signed)

    def look_up(self, values: np.ndarray) -> UInt16[np.ndarray, "..."]:
        return self.entries.take(np.rint(values).astype(np.int64) - self.first, mode="clip")

    @property
    def white(self) -> int:
        return _white(int(self.entries.max()), self.stated_bits)

    @property
    def span(self) -> tuple[float, float]:
        """The values between which the entries change."""
        steps = np.flatnonzero(np.diff(self.entries))
        start, end = (steps[0], steps[-1] + 1) if len(steps) else (0, 1)
        return float(self.first + start), float(self.first + end)


def _white(highest: int, stated_bits: int) -> int:
    """The stated depth holds, unless the entries exceed it, lie far below it, or just fill one bit less."""
    bits = max(8, highest.bit_length())
    is_merely_dim = bits == stated_bits - 1 and highest < 0.99 * 2**bits
    return 2 ** (stated_bits if is_merely_dim else bits) - 1


def palette_colours(stored: np.ndarray, file: pydicom.Dataset) -> Levels:
    if "RedPaletteColorLookupTableData" not in file:  # A segmented palette.
        return pixels.apply_color_lut(stored, file)[..., :3]
    tables = [
        LookupTable.read(
            file[f"{colour}PaletteColorLookupTableDescriptor"].value,
            file[f"{colour}PaletteColorLookupTableData"].value,
            file,
            is_signed=stored.dtype.kind == "i",
        )
        for colour in ("Red", "Green", "Blue")
    ]
    colours = np.stack([table.look_up(stored) for table in tables], axis=-1)
    white = max(tables, key=lambda table: table.entries.max()).white
    return colours.astype(np.uint8) if white == 255 else quantise(np.arange(white + 1) / white)[colours]
