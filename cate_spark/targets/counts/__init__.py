"""The target of a model that learns a claim frequency: a count of claims per unit of time on risk."""
