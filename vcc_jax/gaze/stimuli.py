"""Stimulus names in exports, and the ids of a data folder that they stand for."""

import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping

_IMAGE_TYPES = "png|jpe?g|jp2|bmp|gif|tiff?|webp|dcm|dicom|pcx"
_VIDEO_TYPES = "avi|mp4|mkv|wmv|mov|xvd"
_SUFFIX = re.compile(rf"(\.({_IMAGE_TYPES}|{_VIDEO_TYPES}))+$", re.IGNORECASE)
_TAIL = 40  # Characters in which a suffix is looked for, so that a long name takes no longer.
_VIDEO = re.compile(rf"\.({_VIDEO_TYPES})$", re.IGNORECASE)
_QUOTED = re.compile(r'"([^"]+)"')


def is_media(name: str) -> bool:
    return bool(_SUFFIX.search(name[-_TAIL:]))


def is_video(name: str) -> bool:
    return bool(_VIDEO.search(name))


def media_in(message: str, pattern: re.Pattern[str] | None, *, has_spaces: bool = False) -> str | None:
    """The stimulus that a tracker's message names: what `pattern` captures, else a media file's name."""
    if pattern:
        if not (match := pattern.search(message)):
            return None
        captured = match[1] if pattern.groups else match[0]
        return (captured or "").strip() or None
    if has_spaces:
        return message.strip() if is_media(message.strip()) else None
    if quoted := next(filter(is_media, _QUOTED.findall(message)), None):
        return quoted
    for field in re.split(r"[=,;\"']|: ", message):
        words = field.split()
        for last in (place for place, word in enumerate(words) if is_media(word)):
            # No name begins with a bracket: `benign (3).png` is a whole name.
            first = last
            while first and words[first][0] in "([":
                first -= 1
            return " ".join(words[first : last + 1])
    return None


def word_before(name: str, message: str) -> str:
    """The word that only a space parts from `name`, and that could thus belong to it."""
    before = message.partition(f" {name}")[0].split()[-1:] if f" {name}" in message else []
    return "".join(before)


def without_suffix(name: str) -> str:
    """The name without its media suffix. Other dots stay, because UIDs are full of them."""
    start, tail = name[:-_TAIL], name[-_TAIL:]
    return (start + _SUFFIX.sub("", tail).strip()) or name


def _parts(name: str) -> list[str]:
    return without_suffix(name).replace("\\", "/").split("/")


def plain_ids(names: Iterable[str]) -> dict[str, str]:
    """Each name without folder and suffix, as a data folder forms ids. Folders stay if only they differ."""
    parts = {name: _parts(name) for name in names}
    uses = Counter(path[-1] for path in set(map(tuple, parts.values())))
    return {
        name: path[-1] if path[-1] and uses[path[-1]] == 1 else "/".join(path) for name, path in parts.items()
    }


def match_ids(names: Iterable[str], images: Mapping[str, str]) -> dict[str, str]:
    """The id of each name that fits exactly one of `images`, which maps ids to file paths."""
    owners = defaultdict(set)
    for case, path in images.items():
        for ending in (*_endings(path), _endings(case)[0]):
            owners[ending].add(case)
    matches = {}
    for name in names:
        if name in images:
            matches[name] = name
            continue
        fitting = next((owners[ending] for ending in _endings(name) if ending in owners), set())
        if len(fitting) == 1:
            (matches[name],) = fitting
    return matches


def _endings(name: str) -> list[tuple[str, ...]]:
    """The path's last parts, longest first."""
    parts = _parts(unicodedata.normalize("NFC", name).casefold())[-20:]
    return [tuple(parts[first:]) for first in range(len(parts))]
