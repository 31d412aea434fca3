"""Wraps DeepSpeed, so that a task in plain PyTorch trains alike on any number of ranks and at any ZeRO stage.

Start with network.py, which runs one network in one DeepSpeed engine. distributed/shards.py explains the ZeRO
stages and the fp32 "masters". Most other files here handle one thing that DeepSpeed would get wrong.
"""
