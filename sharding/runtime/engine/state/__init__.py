"""A manager for each kind of state, and the one interface through which the scheduler uses them all."""
