"""The first stage of the published WF-VAE recipe: Kinetics-400, on 8 GPUs. A recipe adds the model's size."""

task = dict(
    type="VideoVAE",
    model=dict(
        type="WFVAE",
        encoder_energy_flow_hidden_size=128,
        decoder_energy_flow_hidden_size=128,
        norm_type="layernorm",
        t_interpolation="trilinear",
    ),
    discriminator=dict(type="PatchDiscriminator3D"),
    perceptual=dict(type="LPIPS", net="vgg"),
    lpips_metric=dict(type="LPIPS", net="alex"),
    perceptual_weight=1.0,
    kl_weight=1e-6,
    wavelet_weight=0.1,
    disc_weight=0.5,
    disc_start=0,
)
data = dict(
    train=dict(type="VideoFolder", root="videos/train", num_frames=25, size=256, clips_per_video=1),
    val=dict(type="VideoFolder", root="videos/val", num_frames=33, size=256, clips_per_video=1),
    batch_size=8,
)
# The losses are sums, so gradient norms are far above 1. The recipe does not clip.
optim = dict(type="AdamW", lr=1e-5, weight_decay=1e-4)
ema = dict(decay=0.999, nets=["generator"])
# An H100 has room to recompute nothing: on 8 GPUs, `ds-train plan` gives 14.5 GiB for L and 11.2 for S.
engine = dict(recompute_cheap_ops=False)
train = dict(length="800000_steps")
evaluation = dict(every=5000, max_samples=256, best="val_ema/psnr")
checkpoint = dict(every=1000, keep=3)
