"""Metrics: pure functions from arrays to estimates, with no file access and no policy."""
