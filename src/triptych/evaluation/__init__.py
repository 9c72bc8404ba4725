"""Scoring that all tasks share: the scorer's base class, and confidence intervals."""
