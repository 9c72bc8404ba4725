"""This package compares variants: it plans their runs, trains them, and says which differences exceed seed noise."""
