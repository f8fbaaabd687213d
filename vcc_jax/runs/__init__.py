"""What is stored about runs and evaluations: typed records, identity, locks and migrations. No JAX."""

from vcc_jax.runs.run import Run

__all__ = ["Run"]
