"""Build a generator from its checkpoint, infer how to call it, and sample it."""
