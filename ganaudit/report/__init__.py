"""Render results as terminal text, HTML pages and export files."""
