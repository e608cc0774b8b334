"""The way from a history to a model version. `pipeline.train` is the whole of it, from top to bottom."""
