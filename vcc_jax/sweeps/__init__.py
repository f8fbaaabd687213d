"""Grids and searches over configs, run locally or on Slurm."""
