"""DCAMIL on four backbones, for AMD."""

from _dcamil import backbones

from vcc_jax import Study


def get_study() -> Study:
    return backbones(window=100)
