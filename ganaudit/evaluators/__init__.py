"""Evaluators: frozen networks that map images to feature vectors. See `registry` for the list."""
