"""Networks: pure modules from a batch to named outputs."""
