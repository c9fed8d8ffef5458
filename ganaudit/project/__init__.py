"""Configuration, splits, and creating and verifying the lock."""
