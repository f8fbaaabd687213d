"""What the words in the name of a folder or a file say about its content."""

import re
from collections.abc import Iterable

from vcc_jax.cases.layouts.listing import SPLIT_NAMES

_IMAGES = {"image", "images", "img", "imgs", "dicom", "dicoms", "dcm", "png", "jpg", "jpeg", "tif", "tiff"}
_FILLERS = {"data", "dataset", "set", "input", "files", "all", "raw", "original", "resized", "preprocessed"}
_OVERLAYS = re.compile(
    r"masks?|gt|ground ?truths?|seg|segmentations?|annotations?|labels|overlays?|thumbnails?"
    r"|gaze( ?maps?)?|heat ?maps?|saliency"
)
_OVERLAY_WORD = re.compile(rf"\b({_OVERLAYS.pattern})\b")
_NUMBERED_PART = re.compile(
    r"\b(fold|split|part|batch|chunk|shard|base|images|patient|subject|person|case|study|series|site) \d+\b"
)


def words(name: str) -> list[str]:
    """`trainLabels_2` gives train, labels and 2."""
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name)
    return re.findall(r"\d+|[^\W\d_]+", spaced.casefold())


def splits_in(names: Iterable[str]) -> set[str]:
    """The splits that any of these names mention."""
    return {SPLIT_NAMES[word] for name in names for word in words(name) if word in SPLIT_NAMES}


def _telling_words(name: str) -> list[str]:
    return [word for word in words(name) if word not in _IMAGES and word not in _FILLERS]


def split_of_folder(name: str) -> str:
    """The split of a folder such as `train` or `Test_Images`; empty for any other."""
    return SPLIT_NAMES.get(" ".join(_telling_words(name)), "")


def may_be_class(name: str) -> bool:
    """False for a folder that is named for a split, a fold, a patient or a kind of file."""
    telling, phrase = _telling_words(name), " ".join(words(name))
    is_size = len(telling) == 1 < len(words(name)) and telling[0].isdigit() and int(telling[0]) >= 32
    is_kind = bool(words(name)) and (not telling or is_size or _OVERLAYS.fullmatch(" ".join(telling)))
    return not (is_kind or splits_in([name]) or _NUMBERED_PART.search(phrase))


def names_an_overlay(name: str) -> bool:
    """Whether it speaks of masks, heat maps or the like, which belong to images but are no cases."""
    return bool(_OVERLAY_WORD.search(" ".join(words(name))))


def without_kind(name: str) -> str:
    """What an image's name and its mask's share: `image_7` and `7_mask_2` both give 7."""
    phrase = " ".join(_telling_words(name))
    numbered_overlay = rf"(?<=\S) ({_OVERLAYS.pattern}) \d$"
    return " ".join(_OVERLAY_WORD.sub("", re.sub(numbered_overlay, "", phrase)).split())
