"""Tables as users save them: Parquet, delimited text and workbooks."""
