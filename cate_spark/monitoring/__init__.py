"""The work of `collect` and `monitor`, which join the nightly runs with outcomes into a history or a report."""
