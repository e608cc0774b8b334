"""A policy, which says what to buy for whom, and the routing of records through it."""
