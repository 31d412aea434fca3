"""A small WF-VAE and its discriminator, which learn the shipped clip on two CPU cores in a few minutes.

LPIPS is off, in the loss and in validation, because its backbone needs a download.
"""

_clips = dict(
    type="VideoFolder", root="{{ fileDirname }}/../footage/bigbuckbunny_256p.mp4", num_frames=5, size=32
)

task = dict(
    type="VideoVAE",
    model=dict(
        type="WFVAE",
        latent_dim=8,
        base_channels=16,
        encoder_num_resblocks=1,
        decoder_num_resblocks=1,
        encoder_energy_flow_hidden_size=16,
        decoder_energy_flow_hidden_size=16,
        norm_type="layernorm",
        t_interpolation="trilinear",
    ),
    discriminator=dict(type="PatchDiscriminator3D", width=8, depth=2),
    disc_start=2,
    disc_weight=0.1,
)
data = dict(
    # Training sees the first 80% of the frames, and validation the rest.
    train=dict(**_clips, span=(0.0, 0.8), clips_per_video=64),
    val=dict(**_clips, span=(0.8, 1.0), clips_per_video=5),
    batch_size=4,
    num_workers=1,
)
optim = dict(type="AdamW", lr=2e-3, weight_decay=1e-4, schedule=dict(type="Cosine", final=0.1))
ema = dict(decay=0.9)
engine = dict(precision="fp32")
train = dict(length=160)
evaluation = dict(every=80, best="val/psnr")
checkpoint = dict(every=80)
