"""DCAMIL, DSMIL and CLAM with 10 to 50 patches a bag, and DCAMIL with tiles instead of gaze, for DR."""

from _dcamil import bags

from vcc_jax import Study


def get_study() -> Study:
    return bags(window=200)
