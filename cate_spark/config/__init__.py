"""What a config says, as plain values that every other package can read, and that a model version stores."""
