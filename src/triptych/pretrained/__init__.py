"""Published models: the hub, their tokenizers and the maps of their weights."""
