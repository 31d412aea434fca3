"""The ranks of a job: how they connect, share out tensors, and agree, fail and stop together."""
