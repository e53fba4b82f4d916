"""A range of blocks, its weights, its adapters and the loss. Knows nothing of ranks."""
