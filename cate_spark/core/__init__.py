"""The mathematics of a model, in NumPy and Arrow. Nothing here imports Spark or scikit-learn."""
