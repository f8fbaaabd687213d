"""What is stored about runs and evaluations: typed records, identity, locks and migrations. No JAX."""
