"""TriDet on ActivityNet-1.3, from TSP features at their own length."""

_base_ = "../_base_/activitynet.py"

_steps = dict(
    fps=15, feature_stride=16, offset_frames=8, trunc_len=768, crop_ratio=(0.9, 1.0), pad_length=768
)

task = dict(
    model=dict(
        type="TriDet",
        projection=dict(
            _delete_=True,
            type="TriDetProj",
            in_channels=512,
            out_channels=256,
            sgp_mlp_dim=2048,
            sgp_win_size=15,
            k=1.3,
            init_conv_vars=0.2,
            input_noise=0.5,
            path_pdrop=0.1,
            use_abs_pe=True,
            max_seq_len=768,
        ),
        rpn_head=dict(
            type="TriDetHead",
            feat_channels=512,
            num_bins=12,
            iou_weight_power=1.0,
            loss_normalizer=400,
            loss=dict(iou_rate=dict(type="GIOULoss")),
        ),
    ),
    post_processing=dict(nms=dict(sigma=0.7, voting_thresh=0.95, max_seg_num=200)),
)
data = dict(train=_steps, val=_steps, test=_steps)
optim = dict(weight_decay=0.04, clip_grad_norm=0.4, schedule=dict(warmup="10_epochs", final=0.05))
