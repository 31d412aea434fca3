"""RVD as published for Cityscapes: 43.6M parameters, 128x128 in colour. It takes 256x256 too."""

_base_ = ["../_base_/rvd.py"]

task = dict(model=dict(dim=64, dim_mults=(1, 1, 2, 2, 4, 4), transform_dim_mults=(1, 2, 3, 4)))
# Cityscapes keeps many scenes in each folder: to train on it, add scene_length=30 to both data sets.
data = dict(train=dict(size=128), val=dict(size=128))
