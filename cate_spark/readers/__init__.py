"""The readers of tables as users save them: Parquet, delimited text, workbooks and scorecards' points tables."""
