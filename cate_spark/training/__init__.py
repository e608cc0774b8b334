"""Training, which turns a table of past records into a model version. Start reading at `pipeline.train`."""
