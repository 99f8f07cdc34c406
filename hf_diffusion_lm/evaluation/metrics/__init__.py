"""Metric scripts for `evaluate.load`. It copies each script to its cache, so they use absolute imports."""
