"""The schema of a config, and what a config is written with. It needs no JAX."""
