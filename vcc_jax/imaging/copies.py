"""Finds near-identical images by their signatures, without comparing every pair."""

import functools
import hashlib
from collections.abc import Iterator, Sequence

import numpy as np
import scipy
from jaxtyping import Float, Int, UInt8, UInt64
from PIL import Image

from vcc_jax.imaging.decoded import Levels

# Runs store signatures, so a change here needs a new run format.


BITS = 512
# Different synthetic X-rays, the most alike images that we know, differ in 130 bits or more.
MAX_DIFFERING_BITS = 100

_MIN_SIDE = 16
_THUMBNAIL_SIDE = 32
_FREQUENCIES = 20
_LUMA = (0.299, 0.587, 0.114)  # JPEG keeps this mixture of red, green and blue best.

_ORDERS = 128
_NEIGHBOURS = 4  # On each side, in each order.

Packed = UInt8[np.ndarray, "n bytes"]
Rows = Int[np.ndarray, " pairs"]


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
    """The directions and offsets. They come from a hash, because NumPy's random streams may change between versions."""
    stream = hashlib.shake_128(b"vcc-jax picture signature").digest(BITS * (_FREQUENCIES**2 + 1))
    draws = np.frombuffer(stream, np.uint8).reshape(BITS, -1)
    return np.where(draws[:, 1:] < 128, -1.0, 1.0), draws[:, 0] / 128


def find_copies(signatures: Sequence[str], among: Sequence[str]) -> list[int | None]:
    """For each signature, the place in `among` of the closest near-identical image. "" matches nothing."""
    wanted, known = _first_places(signatures), _first_places(among)
    closest = np.full(len(wanted), -1)
    fewest = np.full(len(wanted), BITS)
    for rows, others, differing in _close_pairs(_pack(wanted), _pack(known)):
        is_closer = differing < fewest[rows]
        closest[rows[is_closer]] = others[is_closer]
        fewest[rows[is_closer]] = differing[is_closer]
    places = list(known.values())
    found = {signature: places[row] for signature, row in zip(wanted, closest, strict=True) if row >= 0}
    return [found.get(signature) for signature in signatures]


def group_copies(signatures: Sequence[str]) -> list[int]:
    """For each signature, the first place of an image that it is a copy of, directly or through others."""
    distinct = _first_places(sorted(signatures))  # Sorted, so that the order of the rows changes nothing.
    packed, count = _pack(distinct), len(distinct)
    links = scipy.sparse.coo_array((count, count), dtype=bool).tocsr()
    for rows, others in _close_neighbours(packed):
        if len(rows):
            links += scipy.sparse.coo_array((np.ones(len(rows), bool), (rows, others)), shape=links.shape)
    group_of = dict(
        zip(distinct, scipy.sparse.csgraph.connected_components(links, directed=False)[1], strict=True)
    )
    first: dict[int, int] = {}
    return [
        first.setdefault(group_of[signature], place) if signature else place
        for place, signature in enumerate(signatures)
    ]


def _first_places(signatures: Sequence[str]) -> dict[str, int]:
    places: dict[str, int] = {}
    for place, signature in enumerate(signatures):
        if signature:
            places.setdefault(signature, place)
    return places


def _pack(signatures: dict[str, int]) -> Packed:
    return np.frombuffer(bytes.fromhex("".join(signatures)), np.uint8).reshape(len(signatures), BITS // 8)


def _close_pairs(wanted: Packed, known: Packed) -> Iterator[tuple[Rows, Rows, Rows]]:
    """Batches of close rows of `wanted` and `known`, with their differing bits. A batch has a wanted row once.

    Sorted by a random choice of their bytes, copies often lie side by side (Charikar 2002). So only
    neighbours are compared, in many such orders.
    """
    if not len(wanted) or not len(known):
        return
    wanted_words, known_words = wanted.view(np.uint64), known.view(np.uint64)
    for wanted_keys, known_keys in zip(_sort_keys(wanted), _sort_keys(known), strict=True):
        order = np.argsort(known_keys, kind="stable")
        places = np.searchsorted(known_keys[order], wanted_keys)
        for offset in range(-_NEIGHBOURS, _NEIGHBOURS):
            others = order.take(places + offset, mode="clip")
            differing = np.bitwise_count(wanted_words ^ known_words[others]).sum(axis=1, dtype=np.int64)
            rows = np.flatnonzero(differing <= MAX_DIFFERING_BITS)
            yield rows, others[rows], differing[rows]


def _close_neighbours(packed: Packed) -> Iterator[tuple[Rows, Rows]]:
    """Batches of close rows within one set. Each pair is compared once, and as slices of the sorted rows."""
    words = np.ascontiguousarray(packed.view(np.uint64).T)
    for keys in _sort_keys(packed):
        order = np.argsort(keys)
        if (np.diff(keys[order]) == 0).any():  # Only the slower sort orders ties alike on every machine.
            order = np.argsort(keys, kind="stable")
        in_order = words.take(order, axis=1)
        for offset in range(1, _NEIGHBOURS + 1):
            differing = np.bitwise_count(in_order[:, offset:] ^ in_order[:, :-offset])
            places = np.flatnonzero(differing.sum(axis=0, dtype=np.uint16) <= MAX_DIFFERING_BITS)
            yield order[places], order[places + offset]


def _sort_keys(packed: Packed) -> Iterator[UInt64[np.ndarray, " n"]]:
    """For each of the orders, a number for each row."""
    rng = np.random.default_rng(0)
    for _ in range(_ORDERS):
        chosen = rng.choice(BITS // 8, 8, replace=False)
        yield np.ascontiguousarray(packed[:, chosen]).view(">u8")[:, 0].astype(np.uint64)
