"""The predictor, and opening a model as one."""
