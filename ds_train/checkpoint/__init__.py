"""Checkpoints: ranges of flattened tensors, which any layout can write and read."""
