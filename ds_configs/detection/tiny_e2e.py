"""A small AdaTAD, which learns events in generated videos on two CPU cores in about a minute.

Its transformer is random and frozen. The adapters and the detector learn.
"""

from ds_train.models.detection.generated import generated_videos

_base_ = "tiny.py"

_folder = generated_videos()
_videos = dict(
    _delete_=True,
    type="ActionVideos",
    ann_file=f"{_folder}/labels.csv",
    data_path=f"{_folder}/videos",
    fps=10,
    feature_stride=2,
    size=32,
    trunc_len=48,
    window_size=48,
    random_flip=True,
)

task = dict(
    model=dict(
        backbone=dict(
            type="mmaction.Recognizer3D",
            backbone=dict(
                type="VisionTransformerAdapter",
                img_size=32,
                embed_dims=32,
                depth=2,
                num_heads=2,
                num_frames=8,
                total_frames=48,
                with_cp=True,
            ),
        ),
        projection=dict(in_channels=32, attn_cfg=dict(n_mha_win_size=-1), max_seq_len=48),
        rpn_head=dict(num_classes=2),
    )
)
data = dict(train=dict(**_videos, subset_name="training"), val=dict(**_videos, subset_name="validation"))
optim = dict(groups=[dict(match="*.adapter", lr_mult=2.0)])
