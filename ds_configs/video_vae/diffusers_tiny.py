"""A small Wan VAE from the diffusers library, trained from random weights with tiny.py's clips and losses."""

_base_ = "tiny.py"

task = dict(
    model=dict(
        _delete_=True,
        type="DiffusersVAE",
        architecture="AutoencoderKLWan",
        config=dict(
            base_dim=8,
            z_dim=8,
            dim_mult=[1, 2, 2, 2],
            num_res_blocks=1,
            latents_mean=[0.0] * 8,
            latents_std=[1.0] * 8,
        ),
    )
)
train = dict(length=100)
evaluation = dict(every=50)
checkpoint = dict(every=50)
