"""DICOM files, decoded to what a viewer shows."""

import io
import subprocess
import sys
import zlib
from pathlib import Path

import numpy as np
import pydicom
from pydicom import encaps, filereader, pixels, uid
from pydicom.multival import MultiValue

from vcc_jax.errors import UserError
from vcc_jax.imaging.decoded import MAX_FILE_BYTES, DecodedImage, check_size, quantise
from vcc_jax.imaging.scaling import Scaling

_END_OF_IMAGE = b"\xff\xd9"
_JPEG_FAMILY = (*uid.JPEGTransferSyntaxes, *uid.JPEGLSTransferSyntaxes, *uid.JPEG2000TransferSyntaxes)
_BY_PILLOW = (uid.JPEGBaseline8Bit, uid.JPEG2000, uid.JPEG2000Lossless)
_DECODER = """
import io, sys, numpy, pydicom
saved = io.BytesIO()
numpy.save(saved, pydicom.pixels.pixel_array(pydicom.dcmread(sys.argv[1], force=True), index=0))
sys.stdout.buffer.write(saved.getbuffer())
"""


def read_dicom(path: Path, scaling: Scaling) -> DecodedImage:
    _check_inflated_size(path)
    file = pydicom.dcmread(path, defer_size="1 MB", force=True)
    if not any(name in file for name in ("PixelData", "FloatPixelData", "DoubleFloatPixelData")):
        raise UserError(f"{path} holds no pixels: it is truncated, or a DICOM file that is not an image.")
    check_size(path, file.Rows, file.Columns)
    if (frames := int(file.get("NumberOfFrames") or 1)) > 1:
        raise UserError(f"{path} has {frames} frames. Only single images are read: save the frame you want.")
    stored = _stored_values(path, file)
    inferred = 0
    if file.PhotometricInterpretation == "PALETTE COLOR":
        levels = pixels.apply_color_lut(stored, file)[..., :3]
    elif stored.ndim == 3:  # pydicom has turned YBR into RGB.
        levels = stored if file.BitsStored == 8 else quantise(stored / (2**file.BitsStored - 1))
    else:
        levels, inferred = _grey_levels(stored, file, scaling)
    patient, view = (str(file.get(name) or "").strip() for name in ("PatientID", "ViewPosition"))
    return DecodedImage(levels, patient, view.upper(), inferred_bits=inferred)


def leaves_depth_open(path: Path) -> bool:
    """Whether the header claims all 16 bits and gives no window, as exporters do whatever the detector."""
    _check_inflated_size(path)
    file = pydicom.dcmread(path, stop_before_pixels=True, force=True)
    return file.get("BitsStored") == 16 and not _has_window(file)


def _check_inflated_size(path: Path) -> None:
    """pydicom inflates a deflated file whole, before its size can be seen."""
    with path.open("rb") as file:
        filereader.read_preamble(file, force=True)
        meta = filereader.read_dataset(file, False, True, stop_when=lambda tag, *_: tag.group != 2)
        if meta.get("TransferSyntaxUID") == uid.DeflatedExplicitVRLittleEndian:
            inflater, size = zlib.decompressobj(-zlib.MAX_WBITS), 0
            while block := file.read(1 << 16):
                size += len(inflater.decompress(block))
                if size > MAX_FILE_BYTES // 2:
                    raise UserError(f"{path} inflates past the limit of {MAX_FILE_BYTES // (2 * 10**6)} MB.")


def _stored_values(path: Path, file: pydicom.FileDataset) -> np.ndarray:
    if "TransferSyntaxUID" not in file.file_meta:  # Old archives hold bare data sets.
        is_little = file.original_encoding[1]
        file.file_meta.TransferSyntaxUID = (
            uid.ImplicitVRLittleEndian if is_little else uid.ExplicitVRBigEndian
        )
    syntax = file.file_meta.TransferSyntaxUID
    if syntax in _JPEG_FAMILY:
        frame = next(encaps.generate_frames(file.PixelData, number_of_frames=1))
        if _END_OF_IMAGE not in frame.rstrip(b"\0")[-16:]:
            raise UserError(f"{path} is truncated: its compressed pixels stop before their end.")
    if syntax in _BY_PILLOW and (file.SamplesPerPixel == 1 or file.BitsAllocated == 8):
        values = pixels.pixel_array(file, index=0, decoding_plugin="pillow")
    elif syntax in _JPEG_FAMILY:
        values = _decode_apart(path)
    else:
        values = pixels.pixel_array(file, index=0, decoding_plugin="pydicom" if syntax.is_compressed else "")
    if not np.isfinite(values.max()) or not np.isfinite(values.min()):
        raise UserError(f"{path} has pixels that are not finite numbers.")
    return values.astype(values.dtype.newbyteorder("="), copy=False)


def _decode_apart(path: Path) -> np.ndarray:
    """GDCM gets a process of its own: it aborts on some damage, only prints other, and holds the GIL."""
    done = subprocess.run([sys.executable, "-P", "-c", _DECODER, path], capture_output=True)
    if done.returncode or b"Corrupt JPEG" in done.stderr:
        cause = done.stderr.decode(errors="replace").strip().rpartition("\n")[2].strip()[:200]
        raise UserError(f"{path} cannot be decoded: its compressed pixels are damaged or unusual ({cause}).")
    return np.load(io.BytesIO(done.stdout), allow_pickle=False)


def _grey_levels(stored: np.ndarray, file: pydicom.Dataset, scaling: Scaling) -> tuple[np.ndarray, int]:
    # Up to 16 bits, each possible value is mapped once, and the image looks its pixels up.
    by_table = stored.dtype.itemsize <= 2
    values = np.arange(int(stored.min()), int(stored.max()) + 1) if by_table else stored
    measured = pixels.apply_modality_lut(values, file)
    inferred = 0
    if file.get("VOILUTSequence"):
        mapped = pixels.apply_voi(np.rint(measured).astype(np.int64), file)
        shown = mapped / (2 ** file.VOILUTSequence[0].LUTDescriptor[2] - 1)
    elif _has_window(file):
        shown = _window(measured, file)
    elif stored.dtype.kind == "u" and by_table and np.array_equal(measured, values):
        bits = file.BitsStored
        if bits == 16:
            bits, inferred = scaling.depth(stored)
        shown = values / (2**bits - 1)
    else:
        low, high = scaling.value_range(stored)
        usual = measured[(values >= low) & (values <= high)].astype(np.float64)
        shown = (measured - usual.min()) / (np.ptp(usual) or 1)
    if file.PhotometricInterpretation == "MONOCHROME1" or file.get("PresentationLUTShape") == "INVERSE":
        shown = 1 - shown
    levels = quantise(shown)
    if by_table:
        table = np.zeros(1 << 16, np.uint16)
        table[values] = levels  # Negative values index from the end, here and below.
        levels = table[stored]
    return levels[..., None], inferred


def _has_window(file: pydicom.Dataset) -> bool:
    return _first(file.get("WindowCenter")) is not None and (_first(file.get("WindowWidth")) or 0) > 0


def _first(value: object) -> float | None:
    if isinstance(value, MultiValue) and value:
        value = value[0]
    return float(value) if isinstance(value, int | float) else None


def _window(values: np.ndarray, file: pydicom.Dataset) -> np.ndarray:
    """The file's first window (DICOM PS3.3 C.11.2), onto 0 to 1 rather than pydicom's stored range."""
    centre, width = _first(file.WindowCenter) or 0.0, _first(file.WindowWidth) or 1.0
    function = str(file.get("VOILUTFunction") or "LINEAR").upper()
    if function == "SIGMOID":
        return 0.5 + 0.5 * np.tanh(2 * (values - centre) / width)
    if function == "LINEAR_EXACT" or width <= 1:
        return (values - centre) / width + 0.5
    return (values - (centre - 0.5)) / (width - 1) + 0.5
