"""RVD as published for BAIR robot pushing: 37.6M parameters, 64x64 in colour."""

_base_ = ["../_base_/rvd.py"]

task = dict(model=dict(dim=48, dim_mults=(1, 2, 4, 8), transform_dim_mults=(1, 2, 2, 4)))
data = dict(train=dict(size=64, resize="stretch"), val=dict(size=64, resize="stretch"), micro_batch_size=2)
