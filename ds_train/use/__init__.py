"""Using a trained model. Nothing here imports DeepSpeed or starts a process group."""
