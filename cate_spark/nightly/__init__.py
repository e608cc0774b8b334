"""The nightly job. `run` reads from top to bottom, `scoring` moves the data, and `step` decides each record."""
