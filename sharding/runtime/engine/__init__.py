"""From requests to the calls of a pipeline."""
