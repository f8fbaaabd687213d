"""Going: import DataConfig from the schema."""

from vcc_jax.configuration.schema import MAX_FOLDS, DataConfig

__all__ = ["MAX_FOLDS", "Settings", "settle"]
Settings = DataConfig
settle = DataConfig.of
