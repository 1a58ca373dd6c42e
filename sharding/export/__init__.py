"""The one place that runs the steps in order."""
