"""Reads and validates a config file, and merges it with the settings of a stored model version."""
