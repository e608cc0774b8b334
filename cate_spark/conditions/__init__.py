"""The Spark SQL conditions of a config's rules, which mean the same with and without Spark."""
