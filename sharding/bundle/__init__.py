"""A bundle: the folder of modules that `export` writes and `run` reads."""

from sharding.bundle.reading import Bundle, open_bundle

__all__ = ["Bundle", "open_bundle"]
