"""WF-VAE-L as released: 317M parameters, 16 latent channels."""

_base_ = ["../_base_/wfvae.py"]

task = dict(model=dict(base_channels=192, latent_dim=16))
