"""From a graph and its weights' placements to one graph for each rank."""
