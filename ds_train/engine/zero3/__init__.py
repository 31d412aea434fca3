"""Keeps ZeRO-3 correct for models whose control flow or outputs DeepSpeed's hooks do not expect."""
