"""AdaTAD-S on ActivityNet-1.3, end to end from 768 frames of each video."""

_base_ = "../_base_/activitynet.py"

_frames = dict(
    type="ActionVideos",
    data_path="data/activitynet-1.3/raw_data/video",
    size=160,
    resize_length=192,
    frames_per_step=4,
)
_training = dict(crop_area=(0.08, 1.0), random_flip=True, rand_augment=True, color_jitter=0.5)

task = dict(
    model=dict(
        backbone=dict(
            type="mmaction.Recognizer3D",
            backbone=dict(
                type="VisionTransformerAdapter", embed_dims=384, num_heads=6, drop_path_rate=0.1, with_cp=True
            ),
            custom=dict(pretrain="pretrained/videomae_small.pth"),
        ),
        projection=dict(in_channels=384, attn_cfg=dict(n_mha_win_size=-1)),
        rpn_head=dict(loss_weight=2.0),
    ),
    post_processing=dict(nms=dict(sigma=0.7)),
)
data = dict(train=_frames | _training, val=_frames, test=_frames, micro_batch_size=2)
optim = dict(groups=[dict(match="*.scale", weight_decay=0.0), dict(match="*.adapter", lr_mult=0.1)])
# Recomputing nothing overrides with_cp. `ds-train plan` then gives 10.3 GiB on each of 8 GPUs.
engine = dict(precision="fp16", comm_dtype="fp16", recompute_cheap_ops=False)
evaluation = dict(start="8_epochs")
