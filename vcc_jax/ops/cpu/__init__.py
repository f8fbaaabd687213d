"""Kernels that are faster on a CPU. They are imported only there."""
