"""The cases that `jobs/benchmark.py` runs, and the rivals that they are timed beside."""
