"""The target of a model that learns the classes of a label, such as default or no default."""
