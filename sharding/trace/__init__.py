"""From a torch module to graphs, and shardc's own operators."""
