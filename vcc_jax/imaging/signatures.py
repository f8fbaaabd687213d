"""A short signature that an image shares with its resized or recompressed copies, and that shows nothing.

Runs store signatures, so a change here needs a new run format.
"""

import functools
import hashlib

import numpy as np
import scipy
from jaxtyping import Float
from PIL import Image

from vcc_jax.imaging.decoded import Levels

BITS = 512
# Different synthetic X-rays, the most alike images that we know, differ in 130 bits or more.
MAX_DIFFERING_BITS = 100

_MIN_SIDE = 16
_THUMBNAIL_SIDE = 32
_FREQUENCIES = 20
_LUMA = (0.299, 0.587, 0.114)  # JPEG keeps this mixture of red, green and blue best.


def signature_of(levels: Levels) -> str:
    """`BITS` bits in hexadecimal, or "" for an image that is too small or too plain to recognise.

    Each bit says whether a fixed projection of the image's texture falls in an odd or an even
    interval ("universal quantisation", Boufounos 2012). Close textures share most bits. Unlike a
    sign, such a bit does not grow with the projection, so the bits do not add up to an image.
    """
    texture = _texture(levels) if min(levels.shape[:2]) >= _MIN_SIDE else None
    if texture is None:
        return ""
    directions, offsets = _projections()
    projected = np.einsum("bn,n->b", directions, texture)  # `@` would start threads inside each worker.
    intervals = np.floor(projected + offsets).astype(np.int64)
    return np.packbits(intervals % 2).tobytes().hex()


def _thumbnail(levels: Levels) -> Float[np.ndarray, "side side"]:
    size = (_THUMBNAIL_SIDE, _THUMBNAIL_SIDE)
    channels = [
        Image.fromarray(channel.astype(np.float32)).resize(size, Image.Resampling.LANCZOS, reducing_gap=8)
        for channel in np.moveaxis(levels, 2, 0)
    ]
    weights = _LUMA if len(channels) == 3 else None
    return np.average(np.array(channels, np.float64), axis=0, weights=weights)


def _texture(levels: Levels) -> Float[np.ndarray, " n"] | None:
    """A unit vector in which faint detail counts as much as the outline that all X-rays share."""
    spectrum = scipy.fft.dctn(_thumbnail(levels), norm="ortho")[:_FREQUENCIES, :_FREQUENCIES]
    frequency = np.hypot(*np.indices(spectrum.shape))
    detail = np.where(frequency > 2, spectrum * frequency**1.5, 0).ravel()
    rounding_error = 1e-4 * np.abs(spectrum).max()
    if np.abs(detail).max() <= rounding_error:
        return None
    levelled = np.tanh(detail / max(np.median(np.abs(detail)), rounding_error))
    return levelled / np.linalg.norm(levelled)


@functools.cache
def _projections() -> tuple[Float[np.ndarray, "bits n"], Float[np.ndarray, " bits"]]:
    """From a hash, because NumPy's random streams may change between its versions."""
    stream = hashlib.shake_128(b"vcc-jax picture signature").digest(BITS * (_FREQUENCIES**2 + 1))
    draws = np.frombuffer(stream, np.uint8).reshape(BITS, -1)
    return np.where(draws[:, 1:] < 128, -1.0, 1.0), draws[:, 0] / 128
