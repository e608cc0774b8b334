"""Deciding one record at a time in plain Python, which for one record is far quicker than the nightly arrays."""
