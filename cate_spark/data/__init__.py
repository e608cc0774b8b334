"""The conversion of a table's cells to numbers: columns, bins, the label, prices, and the training sample."""
