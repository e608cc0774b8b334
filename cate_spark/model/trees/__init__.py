"""Boosted trees: their stored form, and two kernels that score them."""
