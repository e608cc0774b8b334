"""Compares ways of buying data on held-out records. `run.evaluate` is the whole of it, from top to bottom."""
