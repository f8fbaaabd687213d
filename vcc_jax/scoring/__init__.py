"""Metrics and their intervals, from arrays of labels and probabilities. No JAX."""
