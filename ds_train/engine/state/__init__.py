"""Saves and restores a network's training state, and keeps what is not trained the same on all ranks.

A checkpoint stores each tensor under the key `<net>/<kind>/<parameter>`, where the kind is "weights", "ema"
(their moving average) or "optimizer.<moment>", such as Adam's "exp_avg". Each rank writes and reads only the
ranges of elements that it owns, so a run can resume on another number of ranks or at another ZeRO stage.

Trained weights are saved from the masters, which are the optimizer's flat fp32 shards (see
distributed/shards.py). Frozen parameters, buffers and extra state have no master, and are handled apart.
"""
