"""Coarse maps, and where their cells lie on the canvas."""

import dataclasses

import numpy as np
from jaxtyping import Float
from scipy import ndimage

from vcc_jax.imaging.overlays import Size

BILINEAR, BICUBIC = 1, 3


@dataclasses.dataclass(frozen=True)
class Extent:
    """The rectangle that a map's cells tile, in pixels of the canvas. It may reach beyond the canvas.

    Each tile is centred on its cell's receptive field.
    """

    top: float
    left: float
    bottom: float
    right: float

    def cell(self, grid: tuple[int, ...], index: int) -> "Extent":
        """Cells are counted row by row."""
        height, width = (self.bottom - self.top) / grid[0], (self.right - self.left) / grid[1]
        row, column = divmod(index, grid[1])
        top, left = self.top + row * height, self.left + column * width
        return Extent(top, left, top + height, left + width)

    def nearest_cell(self, grid: tuple[int, ...], x: float, y: float) -> int:
        row = np.clip(grid[0] * (y - self.top) // (self.bottom - self.top), 0, grid[0] - 1)
        column = np.clip(grid[1] * (x - self.left) // (self.right - self.left), 0, grid[1] - 1)
        return int(row * grid[1] + column)

    def enlarge(
        self, cells: Float[np.ndarray, "rows columns"], canvas: Size, order: int = BILINEAR
    ) -> Float[np.ndarray, "h w"]:
        """Interpolates between the cells' centres. Beyond the outermost ones, the map stays level."""
        rows, columns = cells.shape
        down = (np.arange(canvas[0]) + 0.5 - self.top) * rows / (self.bottom - self.top) - 0.5
        across = (np.arange(canvas[1]) + 0.5 - self.left) * columns / (self.right - self.left) - 0.5
        places = np.meshgrid(down.clip(0, rows - 1), across.clip(0, columns - 1), indexing="ij")
        return ndimage.map_coordinates(cells.astype(np.float32), places, order=order, mode="nearest")
