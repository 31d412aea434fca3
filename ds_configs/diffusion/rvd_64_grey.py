"""RVD as published for KTH Actions: 64x64 in grey, with forecasts of 12 frames."""

_base_ = ["rvd_64.py"]

task = dict(model=dict(channels=1))
data = dict(train=dict(grey=True), val=dict(grey=True, num_frames=16))
