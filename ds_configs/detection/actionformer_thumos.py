"""ActionFormer on THUMOS-14."""

_base_ = "../_base_/thumos.py"

task = dict(model=dict(projection=dict(input_pdrop=0.2)))
train = dict(length="35_epochs")
