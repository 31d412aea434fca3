"""WF-VAE-S: 146M parameters, 4 latent channels."""

_base_ = ["../_base_/wfvae.py"]

task = dict(model=dict(base_channels=128, latent_dim=4))
