"""Compares ways of buying data on held-out records. Start reading at `run.evaluate`."""
