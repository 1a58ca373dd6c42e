"""A plan as people and programs read it: JSON, a lock file, a page and a config."""
