"""The settings that the ActivityNet-1.3 recipes share.

The detector is class-agnostic: it finds the segments, and a video-level classifier's scores label them.
"""

_base_ = "opentad.py"

_videos = dict(
    type="ActionFeatures",
    ann_file="data/activitynet-1.3/annotations/activity_net.v1-3.min.json",
    block_list="data/activitynet-1.3/annotations/blocked.json",
    data_path="data/activitynet-1.3/features/anet_tsp_npy_unresize",
    prefix="v_",
    class_agnostic=True,
    filter_gt=True,
)
task = dict(
    model=dict(
        projection=dict(in_channels=512, out_channels=256, use_abs_pe=True, max_seq_len=192),
        neck=dict(in_channels=256, out_channels=256),
        rpn_head=dict(
            num_classes=1, in_channels=256, feat_channels=256, label_smoothing=0.1, loss_normalizer=200
        ),
    ),
    post_processing=dict(
        nms=dict(sigma=0.75, multiclass=False, voting_thresh=0.9, max_seg_num=100),
        external_cls=dict(
            type="CUHKANETClassifier", path="data/activitynet-1.3/classifiers/cuhk_val_simp_7.json", topk=2
        ),
    ),
    tiou_thresholds=[0.5, 0.55, 0.6, 0.65, 0.7, 0.75, 0.8, 0.85, 0.9, 0.95],
)
data = dict(
    train=dict(**_videos, subset_name="training"),
    val=dict(**_videos, subset_name="validation"),
    test=dict(**_videos, subset_name="validation"),
    batch_size=16,
    micro_batch_size=4,
)
optim = dict(lr=1e-3)
train = dict(length="15_epochs")
