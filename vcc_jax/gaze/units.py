"""What x and y mean in a fixation table, as its `units` column states it."""

from vcc_jax.errors import UserError
from vcc_jax.tables import Table

IMAGE_FRACTIONS, IMAGE_PIXELS = "image fractions", "image pixels"
SCREEN_FRACTIONS, SCREEN_PIXELS = "screen fractions", "screen pixels"
# A region that a head-worn tracker follows: a marked monitor, or a reference photograph.
SURFACE_FRACTIONS, SURFACE_PIXELS = "surface fractions", "surface pixels"
CAMERA_FRACTIONS, CAMERA_PIXELS = "camera fractions", "camera pixels"

UNITS = tuple(
    f"{frame} {scale}"
    for frame in ("image", "screen", "surface", "camera")
    for scale in ("fractions", "pixels")
)


def stated_units(table: Table, column: str = "units") -> str | None:
    """Returns "fractions" or "pixels" if the table says so. Refuses gaze that is not on the image yet."""
    if column not in table:
        return None
    cells = [" ".join(cell.casefold().split()) for cell in table.text(column)]
    for row, cell in enumerate(cells):
        if cell in UNITS and not cell.startswith("image"):
            raise UserError(
                f"{table.where(row)}: x and y are {cell}, not positions on the image. Run `vcc gaze` again "
                "with --shown or --image-box to say where the image was."
            )
    stated = set(cells) & {IMAGE_FRACTIONS, IMAGE_PIXELS}
    if len(stated) > 1:
        raise UserError(f"{table.path} mixes image fractions and image pixels. Convert it with `vcc gaze`.")
    return stated.pop().split()[1] if stated else None
