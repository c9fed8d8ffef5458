"""Copy detection: find the real image that a sample reproduces. `index.py` describes the method."""
