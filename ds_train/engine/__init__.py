"""The training loop, and all that stands between it and DeepSpeed."""
