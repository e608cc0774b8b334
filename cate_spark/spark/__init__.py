"""The session, table input, training and scoring on Spark or Spark Connect. All but KMeans use only DataFrames."""
