"""A user's own torch module."""
