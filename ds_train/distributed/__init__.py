"""Coordinates the ranks of a job: how they connect, split tensors, and agree, fail and stop together.

A rank is one process, usually with one GPU. A collective is an operation that all ranks do together, such as
an all-reduce. Each rank waits in it for the others, so a rank that skips one, or calls another, hangs the
job. That is why many docstrings say "All ranks must call this".
"""
