"""This package shows what a model's attention does on an input, and how far that explains its prediction."""
