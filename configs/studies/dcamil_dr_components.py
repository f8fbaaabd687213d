"""DCAMIL with each of its parts on or off, for DR."""

from _dcamil import components

from vcc_jax import Study


def get_study() -> Study:
    return components(window=200)
