"""Weights & Biases and TensorBoard. Each is fed from the run's folder by a process of its own.

So nothing that they do can block training, end it, or draw from its random numbers.
"""
