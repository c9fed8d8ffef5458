"""Pydantic models that are stored or exchanged, and the options. Nothing here imports torch."""
