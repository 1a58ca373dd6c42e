"""The words that the steps share: outlines, state and graphs. Nothing here imports torch."""
