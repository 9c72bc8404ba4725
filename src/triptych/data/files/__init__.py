"""Reads file formats and folder layouts, for any task."""
