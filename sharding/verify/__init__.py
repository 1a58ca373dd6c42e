"""A bundle's numbers against the unsharded model's."""
