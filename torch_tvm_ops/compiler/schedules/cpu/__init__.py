"""The rules for the CPU."""
