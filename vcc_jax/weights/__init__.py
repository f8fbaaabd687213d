"""Importing and exporting weights."""
