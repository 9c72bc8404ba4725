"""What every task is scored by: the scorer, and intervals."""
