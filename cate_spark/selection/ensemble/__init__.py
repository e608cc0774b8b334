"""The greedy filter-wrapper ensemble of Gangavarapu and Patil (Applied Soft Computing 81, 2019).

`method.py` reads top to bottom. `transformer.py` offers it to scikit-learn, and `selector.py` to training.
"""
