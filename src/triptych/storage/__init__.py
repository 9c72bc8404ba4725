"""What is on disk: a run's folder, a model's folder and config files."""
