"""This package draws what a model does."""
