"""Table mechanics on Spark. Everything but KMeans uses the DataFrame API alone, and runs over Connect."""
