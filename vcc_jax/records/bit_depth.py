"""One bit depth for images that come without a data set, and to a run that has none stored."""

import dataclasses
import logging
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from vcc_jax.configuration.schema import DataConfig, DataSource
from vcc_jax.errors import UserError
from vcc_jax.imaging.decoded import common_depth, describe_depth
from vcc_jax.imaging.reading import as_decoded, may_need_depth
from vcc_jax.parallel import map_with_progress

logger = logging.getLogger(__name__)


def with_bit_depth(settings: DataSource, images: Sequence[Path | str | np.ndarray]) -> DataConfig:
    """`config.data` with the depth that these images would get as a data set, unless it has one."""
    settings = DataConfig.of(settings)
    if settings.bit_depth:
        return settings
    bit_depth = common_depth(map_with_progress(_own_depth, images, "Finding the bit depth"))
    if bit_depth:
        logger.info(describe_depth(bit_depth))
    return dataclasses.replace(settings, bit_depth=bit_depth)


def _own_depth(image: Path | str | np.ndarray) -> int:
    if isinstance(image, str | Path) and not may_need_depth(Path(image)):
        return 0
    try:
        return as_decoded(image).inferred_bits
    except UserError:
        return 0  # Whoever goes on to read the image reports it.
