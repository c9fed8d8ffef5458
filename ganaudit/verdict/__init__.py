"""Apply a policy to evidence, and produce a card with the verdict."""
