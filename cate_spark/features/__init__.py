"""From cells to numbers: columns, bins, the label, and the training sample."""
