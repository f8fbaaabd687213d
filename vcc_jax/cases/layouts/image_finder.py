"""From the way a label table names an image to its file."""

from collections import defaultdict
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path, PurePosixPath

from vcc_jax.cases.layouts.folder_names import names_an_overlay, splits_in
from vcc_jax.cases.layouts.listing import loose, path_finder
from vcc_jax.errors import UserError
from vcc_jax.imaging.reading import image_id, list_images


class ImageFinder:
    """A name may lack its suffix. If no name of the table leads to a file, the folders below are searched."""

    def __init__(self, folder: Path, names: Sequence[str]) -> None:
        self._folder = folder
        self.as_written = path_finder(folder)
        # Beside images that are where the table says, a namesake elsewhere is no substitute for a missing one.
        self._searches = not any(_is_file(self.as_written(name)) for name in names if name)

    def find(self, name: str, split: str = "") -> Path | None:
        """Of several files of that name, `split` prefers the one whose folder is named for it."""
        if not self._searches and _is_file(path := self.as_written(name)):
            return path
        written = PurePosixPath(loose(name).replace("\\", "/"))
        namesakes = self._by_id.get(image_id(written.name), [])
        if self._searches:
            found = [file for file in namesakes if self._lies_as_in(file, written.parent.parts)]
            found = [file for file in found if loose(file.name) == written.name] or found
        else:
            lacks_suffix = image_id(written.name) == written.name
            found = [file for file in namesakes if lacks_suffix and file.parent == path.parent]
        if len(found) > 1:
            found = [file for file in found if splits_in(self._folders_of(file)) == {split}] or found
        if len(found) > 1:
            raise UserError(
                f"{found[0]} and {found[1]} could both be the image {name!r}. "
                "Write its folder and suffix in the table, or keep one."
            )
        return found[0] if found else None

    @cached_property
    def _by_id(self) -> dict[str, list[Path]]:
        by_id = defaultdict(list)
        for path in list_images(self._folder):
            by_id[image_id(loose(path.name))].append(path)
        return by_id

    def _folders_of(self, file: Path) -> tuple[str, ...]:
        return file.parts[len(self._folder.parts) : -1]

    def _lies_as_in(self, file: Path, written: tuple[str, ...]) -> bool:
        """Either path may start further up than the other, but where both name a folder they must agree."""
        folders = self._folders_of(file)
        unwritten = folders[: max(0, len(folders) - len(written))]
        agree = all(loose(own) == named for own, named in zip(folders[::-1], written[::-1], strict=False))
        return agree and not any(map(names_an_overlay, unwritten))


def _is_file(path: Path) -> bool:
    try:
        return path.is_file()
    except OSError:  # A cell can be too long for a path.
        return False
