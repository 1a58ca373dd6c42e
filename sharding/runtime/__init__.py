"""Loads a bundle's modules on IREE's runtime and drives them."""
