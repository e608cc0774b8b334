"""The nightly job. Only `run` and the modules that it names need Spark; workers import `scoring` alone."""
