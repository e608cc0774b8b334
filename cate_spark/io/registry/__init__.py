"""Stored models: their format, its migrations, and the folder of versions."""
