"""For the author of an op: `check` and `benchmark`."""
