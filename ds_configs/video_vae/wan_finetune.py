"""Fine-tunes the decoder of Wan 2.1's VAE, so that its latents and the models trained on them stay valid.

Wan's makers published no training code. The losses are WF-VAE's, and the other settings are our choice.
"""

_base_ = "../_base_/wfvae.py"

task = dict(
    model=dict(_delete_=True, type="DiffusersVAE", pretrained="Wan-AI/Wan2.1-T2V-1.3B-Diffusers/vae"),
    freeze_encoder=True,
    disc_start=2000,  # The decoder first settles on the new footage.
    disc_weight=0.1,
)
data = dict(train=dict(num_frames=17), val=dict(num_frames=17))
optim = dict(lr=1e-5, schedule=dict(type="Constant", warmup=200))
engine = dict(activation_checkpointing=False)  # `ds-train plan` gives 20.8 GiB on each of 8 GPUs.
train = dict(length=20_000)
