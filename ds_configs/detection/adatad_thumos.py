"""AdaTAD-S on THUMOS-14, end to end from every 4th frame."""

_base_ = "../_base_/thumos.py"

_frames = dict(
    _delete_=True,
    type="ActionVideos",
    ann_file="data/thumos-14/annotations/thumos_14_anno.json",
    class_map="data/thumos-14/annotations/category_idx.txt",
    data_path="data/thumos-14/raw_data/video",
    filter_gt=True,
    feature_stride=4,
    whole_frames=True,
    size=160,
    window_size=768,
)
_training = dict(trunc_len=768, trunc_thresh=0.75, crop_ratio=(0.9, 1.0))
_training |= dict(crop_area=(0.08, 1.0), random_flip=True, rand_augment=True, color_jitter=0.5)

task = dict(
    model=dict(
        backbone=dict(
            type="mmaction.Recognizer3D",
            backbone=dict(
                type="VisionTransformerAdapter", embed_dims=384, num_heads=6, drop_path_rate=0.1, with_cp=True
            ),
            custom=dict(pretrain="pretrained/videomae_small.pth"),
        ),
        projection=dict(in_channels=384, attn_cfg=dict(n_mha_win_size=-1), max_seq_len=768),
    ),
    post_processing=dict(nms=dict(sigma=0.7, min_score=0.0)),
)
data = dict(
    train=dict(**_frames, **_training, subset_name="training"),
    val=dict(**_frames, subset_name="validation", window_overlap_ratio=0.25),
    test=dict(**_frames, subset_name="validation", window_overlap_ratio=0.5),
)
optim = dict(groups=[dict(match="*.scale", weight_decay=0.0), dict(match="*.adapter", lr_mult=2.0)])
# Recomputing nothing overrides with_cp. `ds-train plan` then gives 5.4 GiB on each of 2 GPUs.
engine = dict(precision="fp16", comm_dtype="fp16", recompute_cheap_ops=False)
train = dict(length="100_epochs", stop_at="60_epochs")
evaluation = dict(start="40_epochs", every="2_epochs", test_every="10_epochs")
