"""Loads published models: it fetches them from the Hub, reads their tokenizers and maps their weights."""
