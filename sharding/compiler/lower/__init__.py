"""From a graph's nodes to MLIR."""
