"""Any preset at a size that trains in minutes on a CPU."""

from typing import Any

from vcc_jax.configuration.keys import flatten
from vcc_jax.configuration.loading import ConfigSource, get_config

# A method shrinks as the first of these presets does into the second.
_IMAGES, _BAGS = ("vcc_net", "vcc_net_small"), ("dcamil_amd", "dcamil_small")
_SMALL_BACKBONE = "resnet10"


def small_overrides(preset: ConfigSource) -> dict[str, Any]:
    """Random weights, a small backbone, small images and a short schedule. The loss stays as it is.

    All methods of one kind of input get the same images and schedule, so their results can be compared.
    """
    config = flatten(get_config(preset))
    full, small = (
        flatten(get_config(name)) for name in (_IMAGES if config["input.kind"] == "image" else _BAGS)
    )
    overrides = {
        key: value
        for key, value in small.items()
        if key in config and value != full.get(key) and not key.startswith(("name", "loss.", "stages."))
    }
    return overrides | ({"model.backbone": _SMALL_BACKBONE} if "model.backbone" in config else {})
