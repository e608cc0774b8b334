"""The classifiers, which are fitted on the sample and handed on as plain arrays."""
