"""The work of `collect` and `monitor`, which join the nightly runs with outcomes into training data or a report."""
