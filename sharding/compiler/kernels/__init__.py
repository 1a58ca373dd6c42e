"""Hand-scheduled kernels, and what those of all targets share."""
