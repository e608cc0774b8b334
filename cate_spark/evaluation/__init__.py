"""Compares ways of buying data on held-out records."""
