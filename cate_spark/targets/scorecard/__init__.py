"""The target of a model that keeps the decisions of an approved scorecard, which the config calls the incumbent."""
