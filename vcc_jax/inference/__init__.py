"""Using a trained run: prediction, evaluation and import."""
