"""ActionFormer on THUMOS-14."""

_base_ = "../_base_/thumos.py"

task = dict(model=dict(projection=dict(input_pdrop=0.2)))
engine = dict(recompute_cheap_ops=False)  # `ds-train plan` gives only 1.1 GiB with everything kept.
train = dict(length="35_epochs")
