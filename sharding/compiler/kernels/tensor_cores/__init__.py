"""Launches of the Triton kernels, and their compilation. Nothing here imports Triton."""
