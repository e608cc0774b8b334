"""Files on any file system, and the exclusive creation of a file on which commits are built."""
