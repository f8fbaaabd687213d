"""Random changes to one example, on the device. One draw moves the image, its gaze and its fixations."""

import dataclasses

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, PRNGKeyArray

from vcc_jax.configuration.schema import BasicChanges


def _sample(maps: Float[Array, "h w c"], points: Float[Array, "h w 2"]) -> Float[Array, "h w c"]:
    """Bilinear values at (x, y) in pixels from the top left corner; zero beyond the edge."""
    height, width, _ = maps.shape
    corner = jnp.floor(points - 0.5)
    share = points - 0.5 - corner
    padded = jnp.pad(maps, ((1, 1), (1, 1), (0, 0)))
    total = jnp.zeros_like(maps)
    for dx, dy in ((0, 0), (0, 1), (1, 0), (1, 1)):
        columns = jnp.clip(corner[..., 0].astype(jnp.int32) + dx + 1, 0, width + 1)
        rows = jnp.clip(corner[..., 1].astype(jnp.int32) + dy + 1, 0, height + 1)
        weight = jnp.abs(1 - dx - share[..., :1]) * jnp.abs(1 - dy - share[..., 1:])
        total += weight * padded[rows, columns]
    return total


@dataclasses.dataclass(frozen=True)
class Augmentation(BasicChanges):
    """A flip, a shift with scale and rotation, brightness with contrast, and gamma, each with `probability`."""

    def __call__(
        self,
        key: PRNGKeyArray,
        image: Float[Array, "h w 3"],
        gaze: Float[Array, "h w"],
        inside: Bool[Array, "h w"],
        fixations: Float[Array, "f 3"],
    ) -> tuple[Float[Array, "h w 3"], Float[Array, "h w"], Bool[Array, "h w"], Float[Array, "f 3"]]:
        # Drawn in float32, so that every precision sees the same changes.
        draws = jax.random.uniform(key, (11,), jnp.float32).astype(image.dtype)
        flipped, moved, lit, curved = draws[:4] < self.probability
        # Each amount lies between -1 and 1, and is 0 for a change that is not made.
        amounts = 2 * draws[4:] - 1
        move = jnp.where(moved, amounts[:4], 0)
        light = jnp.where(lit, amounts[4:6], 0)
        curve = jnp.where(curved, amounts[6], 0)

        image = jnp.clip(image * (1 + self.contrast * light[0]) + self.brightness * light[1], 0, 1)
        image = jnp.where(inside[..., None], image ** (1 + self.gamma * curve), 0)

        height, width = gaze.shape
        size = jnp.array([width, height], image.dtype)
        angle, zoom = jnp.deg2rad(self.rotation) * move[2], 1 + self.scale * move[3]
        mirror = jnp.array([jnp.where(flipped & self.flip, -1, 1), 1], image.dtype)
        centre = size / 2 + self.shift * move[:2] * size

        def turn(points: Float[Array, "*n 2"], by: Float[Array, ""]) -> Float[Array, "*n 2"]:
            x, y = points[..., 0], points[..., 1]
            return jnp.stack([x * jnp.cos(by) - y * jnp.sin(by), x * jnp.sin(by) + y * jnp.cos(by)], -1)

        pixels = jnp.stack(jnp.meshgrid(jnp.arange(width), jnp.arange(height)), -1).astype(image.dtype) + 0.5
        sources = turn(pixels - centre, -angle) / zoom * mirror + size / 2
        maps = _sample(jnp.concatenate([image, gaze[..., None], inside[..., None]], -1), sources)

        points = (turn((fixations[:, :2] - 0.5) * size * mirror, angle) * zoom + centre) / size
        visible = jnp.all((points >= 0) & (points <= 1), -1, keepdims=True)
        fixations = jnp.where(visible, jnp.concatenate([points, fixations[:, 2:]], -1), 0)
        return maps[..., :3], maps[..., 3], maps[..., 4] > 0.5, fixations
