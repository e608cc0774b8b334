"""The reading of a config file, its checks, and how it is laid over a stored model version."""
