"""Drawn images with synthetic gaze, for the demo and for tests."""
