"""Runs a job's GPU code on a machine without a GPU, to find what would fail or be slow on one.

Tensors on the simulated GPU have shapes and dtypes but no values, so a model of any size can be tried. No
kernel runs, and nothing is learnt about streams or speed.

    device.py     the simulated GPU, which refuses a mix of devices and counts the host's waits for it
    passes.py     a task's loss, evaluation and preview on fake CUDA tensors, under CUDA's own autocast
    cluster.py    DeepSpeed's view of a cluster of such GPUs
    steps.py      whole training steps in the real engine, as rank 0 of that cluster

Autograd needs a driver for CUDA tensors, so steps.py uses the meta device instead.

These modules change torch's and DeepSpeed's global state, so use them in a process of their own.
"""
