"""Plumbing: atomic writes, paths, the terminal, the user's code and private APIs."""
