"""Loads a trained model as a predictor, which maps raw inputs to results."""
