"""A trained model, its card, and the decisions that it makes."""
