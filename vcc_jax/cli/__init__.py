"""The vcc command."""
