"""A run's config, as prediction needs it."""

from collections.abc import Mapping
from typing import Any

from ml_collections import ConfigDict

from vcc_jax.configuration.defaults import base_config
from vcc_jax.configuration.keys import to_nested
from vcc_jax.configuration.loading import get_config
from vcc_jax.errors import UserError
from vcc_jax.models.base import Model
from vcc_jax.runs import Run
from vcc_jax.training.record import is_trusted

# Other keys either made the weights, or mean nothing after training.
_OVERRIDABLE = ("precision", "matmul_precision", "train.batch_size", "data.", "model.", "input.")


def _users_model(run: Run, trust_code: bool) -> dict[str, Any]:
    if not run.code_file.exists():
        raise UserError(
            f"{run} uses a model that was defined in Python. Open it with vcc_jax.load(run, network=TheClass)."
        )
    if not (trust_code or is_trusted(run)):
        raise UserError(
            f"{run} needs to run {run.code_file}, which was not trained with here. Read it, then pass --trust-code."
        )
    return get_config(run.code_file).model.to_dict()


def stored_config(
    run: Run, overrides: Mapping[str, Any], network: type[Model] | None, trust_code: bool
) -> ConfigDict:
    config, defaults = to_nested(run.info["config"]), base_config().to_dict()
    for group in ("data", "train", "augment"):
        config[group] = defaults[group] | config[group]  # Keys newer than the run take their defaults.
    code = [key.removeprefix("model.") for key in run.info["code"] if key.startswith("model.")]
    if network is not None:
        config["model"]["network"] = network
    elif code:
        fields = _users_model(run, trust_code)
        config["model"] |= {name: fields[name] for name in code}
    resolved = get_config(defaults | config, overrides)
    for key in overrides:
        if not key.startswith(_OVERRIDABLE):
            raise UserError(f"{key} has no effect on a trained run.")
    return resolved
