"""What `python -m benchmarks` runs. A peer's module imports nothing of Triptych, which would add to its memory."""
