"""The tools that keep the manual true: they run its examples, generate its reference and take its pictures."""
