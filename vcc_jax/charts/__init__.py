"""The one plotting style, and the charts that sweeps and reports share."""
