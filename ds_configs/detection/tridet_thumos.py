"""TriDet on THUMOS-14."""

_base_ = "../_base_/thumos.py"

task = dict(
    model=dict(
        type="TriDet",
        projection=dict(
            _delete_=True,
            type="TriDetProj",
            in_channels=2048,
            out_channels=512,
            sgp_mlp_dim=768,
            sgp_win_size=1,
            k=5,
            init_conv_vars=0,
            input_noise=0.0005,
            path_pdrop=0.1,
            max_seq_len=2304,
        ),
        rpn_head=dict(
            type="TriDetHead", num_bins=16, iou_weight_power=0.2, loss=dict(iou_rate=dict(type="GIOULoss"))
        ),
    )
)
optim = dict(weight_decay=0.025, schedule=dict(warmup="20_epochs"))
train = dict(length="40_epochs")
