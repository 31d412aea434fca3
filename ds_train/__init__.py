"""Train video and 3D models on DeepSpeed, with the same result on any number of GPUs."""
