"""Saves, reads and resumes from ds-train's checkpoints, which any number of ranks can write and read."""
