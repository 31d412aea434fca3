"""Imported once by the server that forks the CPU ranks of test jobs."""

import gc
import os

os.environ["OMP_NUM_THREADS"] = "1"

import deepspeed
import torch._inductor.compile_fx  # noqa: F401 (`deepspeed.initialize` imports it, which takes seconds)

import ds_train.registry
import ds_train.training.loop
import ds_train.training.run

ds_train.registry.TASKS.everything()
dict(deepspeed.ops.__compatible_ops__)  # The first look at it probes the machine for a second.
# Few CPUs have fp16 instructions. The real fp16 arithmetic and loss scaler run without them too.
type(deepspeed.get_accelerator()).is_fp16_supported = lambda _: "WITHOUT_FP16" not in os.environ
gc.freeze()  # DeepSpeed collects garbage often as it starts, and would walk all these modules each time.
