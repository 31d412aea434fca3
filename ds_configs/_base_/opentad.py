"""The settings that OpenTAD's recipes share: the ActionFormer for THUMOS-14, and how it is trained."""

task = dict(
    type="ActionDetection",
    model=dict(
        type="ActionFormer",
        projection=dict(
            type="Conv1DTransformerProj",
            in_channels=2048,
            out_channels=512,
            arch=(2, 2, 5),
            conv_cfg=dict(kernel_size=3, proj_pdrop=0.0),
            norm_cfg=dict(type="LN"),
            attn_cfg=dict(n_head=4, n_mha_win_size=19),
            path_pdrop=0.1,
            max_seq_len=2304,
        ),
        neck=dict(type="FPNIdentity", in_channels=512, out_channels=512, num_levels=6),
        rpn_head=dict(
            type="ActionFormerHead",
            num_classes=20,
            in_channels=512,
            feat_channels=512,
            num_convs=2,
            prior_generator=dict(
                type="PointGenerator",
                strides=[1, 2, 4, 8, 16, 32],
                regression_range=[(0, 4), (4, 8), (8, 16), (16, 32), (32, 64), (64, 10000)],
            ),
            loss_normalizer=100,
            loss=dict(cls_loss=dict(type="FocalLoss"), reg_loss=dict(type="DIOULoss")),
        ),
    ),
    post_processing=dict(nms=dict(sigma=0.5, min_score=0.001, max_seg_num=2000)),
)
optim = dict(
    type="AdamW",
    lr=1e-4,
    weight_decay=0.05,
    decay_1d=False,
    groups=[dict(match="*.scale", weight_decay=0.0)],
    clip_grad_norm=1.0,
    schedule=dict(type="Cosine", warmup="5_epochs"),
)
ema = dict(decay=0.999)
engine = dict(precision="fp32", deterministic=True)
# A video's result depends on its padding, so videos are evaluated one at a time.
evaluation = dict(every="1_epochs", test_every="5_epochs", micro_batch_size=1, best="val_ema/loss")
checkpoint = dict(every="1_epochs")
seed = 42
