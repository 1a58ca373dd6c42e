"""Modules on real devices, in this process."""
