"""A DICOM file's stored values, whatever their compression."""

import io
import subprocess
import sys
from pathlib import Path

import numpy as np
import pydicom
from pydicom import encaps, pixels, uid

from vcc_jax.errors import UserError

_END_OF_IMAGE = b"\xff\xd9"
_HIGH_THROUGHPUT = (uid.HTJ2KLossless, uid.HTJ2KLosslessRPCL, uid.HTJ2K)
_BY_PILLOW = (uid.JPEGBaseline8Bit, uid.JPEG2000, uid.JPEG2000Lossless, *_HIGH_THROUGHPUT)
_JPEG_FAMILY = (*uid.JPEGTransferSyntaxes, *uid.JPEGLSTransferSyntaxes, *_BY_PILLOW)
_BY_PYDICOM = (*uid.UncompressedTransferSyntaxes, uid.RLELossless)

# Programs that save the pixels of the file that they are given, in the syntax that they are given.
_THROUGH_PYDICOM = """
import io, sys, numpy, pydicom
file = pydicom.dcmread(sys.argv[1], force=True)
file.file_meta.TransferSyntaxUID = sys.argv[2]
saved = io.BytesIO()
numpy.save(saved, pydicom.pixels.pixel_array(file, index=0))
sys.stdout.buffer.write(saved.getbuffer())
"""
# pydicom does not hand 12-bit JPEG to GDCM, whose own reader decodes it.
_TWELVE_BITS = """
import io, sys, gdcm, numpy
reader = gdcm.ImageReader()
reader.SetFileName(sys.argv[1])
content = reader.GetImage().GetBuffer() if reader.Read() else None
if content is None:
    sys.exit("GDCM cannot decode them")
saved = io.BytesIO()
numpy.save(saved, numpy.frombuffer(content.encode("utf-8", "surrogateescape"), numpy.uint16))
sys.stdout.buffer.write(saved.getbuffer())
"""


def stored_values(path: Path, file: pydicom.FileDataset) -> np.ndarray:
    """An array (h, w), or (h, w, 3) in RGB."""
    syntax = file.file_meta.TransferSyntaxUID
    if syntax in _BY_PYDICOM:
        values = pixels.pixel_array(file, index=0, decoding_plugin="pydicom" if syntax.is_compressed else "")
    elif syntax in _JPEG_FAMILY:
        values = _from_jpeg(path, file, syntax)
    else:
        raise _unsupported(path, syntax)
    if not np.isfinite(values.max()) or not np.isfinite(values.min()):
        raise UserError(f"{path} has pixels that are not finite numbers.")
    return values.astype(values.dtype.newbyteorder("="), copy=False)


def _from_jpeg(path: Path, file: pydicom.FileDataset, syntax: uid.UID) -> np.ndarray:
    frame = next(encaps.generate_frames(file.PixelData, number_of_frames=1))
    if _END_OF_IMAGE not in frame.rstrip(b"\0")[-16:]:
        raise UserError(f"{path} is truncated: its compressed pixels stop before their end.")
    # OpenJPEG reads both kinds of JPEG 2000, but pydicom offers it only the older one.
    read_as = uid.JPEG2000 if syntax in _HIGH_THROUGHPUT else syntax
    if syntax in _BY_PILLOW and (file.SamplesPerPixel == 1 or file.BitsAllocated == 8):
        file.file_meta.TransferSyntaxUID = read_as
        return pixels.pixel_array(file, index=0, decoding_plugin="pillow")
    if syntax != uid.JPEGExtended12Bit or file.BitsStored == 8:
        return _decode_apart(_THROUGH_PYDICOM, path, syntax, read_as)
    if file.SamplesPerPixel != 1:
        raise _unsupported(path, syntax, " in colour")
    values = _decode_apart(_TWELVE_BITS, path, syntax, read_as).reshape(file.Rows, file.Columns)
    if not file.PixelRepresentation:
        return values
    unused_bits = 16 - file.BitsStored
    return (values << unused_bits).view(np.int16) >> unused_bits  # The shifts extend the sign.


def _decode_apart(program: str, path: Path, syntax: uid.UID, read_as: uid.UID) -> np.ndarray:
    """GDCM gets a process of its own: it aborts on some damage, only prints other, and holds the GIL."""
    done = subprocess.run([sys.executable, "-P", "-c", program, path, read_as], capture_output=True)
    if done.returncode or b"Corrupt JPEG" in done.stderr:
        cause = done.stderr.decode(errors="replace").strip().rpartition("\n")[2].strip()[:200]
        raise UserError(
            f"{path} cannot be decoded: its pixels, in {_describe(syntax)}, are damaged or unusual ({cause})."
        )
    return np.load(io.BytesIO(done.stdout), allow_pickle=False)


def _describe(syntax: uid.UID) -> str:
    name = "" if syntax.name == syntax else f" ({syntax.name})"
    return f"the transfer syntax {syntax}{name}"


def _unsupported(path: Path, syntax: uid.UID, detail: str = "") -> UserError:
    return UserError(
        f"{path} has {_describe(syntax)}{detail}, which is not read. Export it uncompressed, or convert it "
        "with a tool such as GDCM's `gdcmconv --raw`."
    )
