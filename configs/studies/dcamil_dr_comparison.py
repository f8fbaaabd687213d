"""DCAMIL against the six bag methods of its paper, for DR."""

from _dcamil import comparison

from vcc_jax import Study


def get_study() -> Study:
    return comparison(window=200)
