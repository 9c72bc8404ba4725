"""Low-level helpers: atomic writes, paths, the terminal, loading the user's code, and private APIs."""
