"""A small ActionFormer, which learns generated features on two CPU cores in about a minute."""

from ds_train.models.detection.generated import generated_features

_folder = generated_features()
_videos = dict(
    type="ActionFeatures",
    ann_file=f"{_folder}/annotations.json",
    data_path=f"{_folder}/features",
    feature_stride=4,
    trunc_len=128,
    crop_ratio=(0.9, 1.0),
)

task = dict(
    type="ActionDetection",
    model=dict(
        type="ActionFormer",
        projection=dict(
            type="Conv1DTransformerProj",
            in_channels=16,
            out_channels=32,
            arch=(2, 1, 2),
            attn_cfg=dict(n_head=2, n_mha_win_size=9),
            path_pdrop=0.1,
            max_seq_len=128,
        ),
        neck=dict(type="FPNIdentity", in_channels=32, out_channels=32, num_levels=3),
        rpn_head=dict(
            type="ActionFormerHead",
            num_classes=3,
            in_channels=32,
            feat_channels=32,
            num_convs=2,
            prior_generator=dict(
                type="PointGenerator", strides=[1, 2, 4], regression_range=[(0, 6), (6, 12), (12, 10000)]
            ),
            loss_normalizer=10,
            loss=dict(cls_loss=dict(type="FocalLoss"), reg_loss=dict(type="DIOULoss")),
        ),
    ),
    post_processing=dict(nms=dict(min_score=0.001, max_seg_num=50)),
)
data = dict(
    train=dict(**_videos, subset_name="training"),
    val=dict(**_videos, subset_name="validation"),
    batch_size=8,
    micro_batch_size=2,
    num_workers=1,
)
optim = dict(
    type="AdamW", lr=5e-3, decay_1d=False, clip_grad_norm=1.0, schedule=dict(type="Cosine", warmup=10)
)
engine = dict(precision="fp32")
train = dict(length=100)
evaluation = dict(every=50, best="val/mAP")
checkpoint = dict(every=50)
