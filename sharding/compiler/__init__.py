"""From each rank's graph to an IREE module."""
