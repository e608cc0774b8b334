"""Files and folders on any file system, the encodings in which rows are stored or sent, and the format number."""
