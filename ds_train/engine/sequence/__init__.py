"""Implements `engine.sequence_parallel`, behind the functions that models call in ds_train/sequence.py.

degrees.py     which degrees a task allows, and how many tokens each rank gets
exchange.py    moves tokens and heads between the ranks of a group
stand_in.py    gives the shapes of such an exchange in one process, for `plan` and `check`
"""
