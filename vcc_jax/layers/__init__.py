"""Linen blocks that the models share."""
