"""What the published runs and their outcomes add up to: a new history, and a report on the decisions."""
