"""The feature selection of Gangavarapu and Patil (Applied Soft Computing 81, 2019): a tuned vote of five filters.

Start at `method.py`. `transformer.py` offers it to scikit-learn, and `selector.py` to training.
"""
