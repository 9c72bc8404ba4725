"""The base LightningModule and what stands beside it: optimisers, LoRA and sharding."""
