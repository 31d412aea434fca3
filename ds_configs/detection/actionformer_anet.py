"""ActionFormer on ActivityNet-1.3, from TSP features that are resized to 192 steps."""

_base_ = "../_base_/activitynet.py"

# feature_stride counts frames at 15 a second. `predict` uses it to get a video's length from its features.
_steps = dict(feature_stride=16, resize_length=192, trunc_len=192, crop_ratio=(0.9, 1.0))

task = dict(
    model=dict(
        projection=dict(attn_cfg=dict(n_mha_win_size=[7, 7, 7, 7, 7, -1]), input_pdrop=0.2),
        rpn_head=dict(loss_weight=2.0),
    )
)
data = dict(train=_steps, val=_steps, test=_steps)
engine = dict(recompute_cheap_ops=False)  # `ds-train plan` gives only 0.2 GiB with everything kept.
