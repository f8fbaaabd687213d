"""From a preset or a file, with overrides, to a checked config. It knows the models and the loss terms."""
