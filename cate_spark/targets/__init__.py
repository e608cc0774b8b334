"""The things that a model can predict, one package for each. `model/target.py` says what a package must define."""
