"""Turns the user's files into batches, for any task: formats, splits, the cache, the batch plan and tokenizers."""
