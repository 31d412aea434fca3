"""The wrapper around DeepSpeed. Start with `network`, which runs one network in one DeepSpeed engine."""
