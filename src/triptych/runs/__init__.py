"""A run from its config to its results: the folder, resuming and loggers."""
