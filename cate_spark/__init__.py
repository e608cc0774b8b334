"""Learn which data is worth buying for whom."""
