"""Keeps ZeRO-3 correct for models whose control flow or outputs DeepSpeed's hooks do not expect.

At ZeRO-3 each rank stores only a shard of every weight. DeepSpeed's hooks gather a module's weights from all
ranks just before it runs, and release them afterwards. So all ranks must call the same modules in the same
order, in the forward and in the backward pass.

    lockstep.py      runs each micro-batch, using the next two files
    call_order.py    detects ranks that call different modules
    gathering.py     keeps weights gathered where the hooks would release them too soon
    sharding.py      shards the parameters at the start, one at a time
    bucketed.py      gathers many weights in a few collectives
    quantised.py     limits ZeRO++ to the tensors that its kernels can take
"""
