"""A run's config, as prediction needs it."""

from collections.abc import Mapping

from ml_collections import ConfigDict

from vcc_jax.configuration.keys import to_nested
from vcc_jax.errors import UserError
from vcc_jax.models.base import Model
from vcc_jax.resolution.loading import get_config
from vcc_jax.runs.code import load_code
from vcc_jax.runs.own_scores import put
from vcc_jax.runs.run import Run

# Other keys either made the weights, or mean nothing after training.
_OVERRIDABLE = ("precision", "matmul_precision", "train.batch_size", "data.", "model.", "input.")


def stored_config(
    run: Run, overrides: Mapping[str, object], network: type[Model] | None, trust_code: bool
) -> ConfigDict:
    """The record holds only the names of the user's own classes, so the classes themselves are put back."""
    config = to_nested(run.record.config)
    given: dict[str, object] = {key: value for key, value in overrides.items() if callable(value)}
    if network is not None:
        given["model.network"] = network
    wanted = [key for key in run.record.code if key.startswith("model.") and key not in given]
    if wanted:
        given |= load_code(run, wanted, trust_code)
    for key in given.keys() & {"model.network", *run.record.code}:
        put(config, key, given[key])
    resolved = get_config(config, overrides)
    for key in overrides:
        if not key.startswith(_OVERRIDABLE):
            raise UserError(f"{key} has no effect on a trained run.")
    if resolved.data.bit_depth is None:
        resolved.data.bit_depth = run.record.bit_depth
    return resolved
