"""The drafting of a first config for a table, guessed from its first rows and a price list."""
