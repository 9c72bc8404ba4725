"""Comparing variants: planning their runs, running them, and saying what is more than seed noise."""
