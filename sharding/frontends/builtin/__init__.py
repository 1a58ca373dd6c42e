"""The families that shardc implements itself."""
