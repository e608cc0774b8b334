"""Stored models: their format and its migrations, and the folder that holds their versions."""
