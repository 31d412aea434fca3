"""Robo3R without Pi3: the encoder is DINOv2's, under Apache-2.0, and the rest starts from random weights."""

_base_ = "robo3r.py"

task = dict(encoder_weights="facebook/dinov2-with-registers-large")
init_from = []
optim = dict(lr=1e-4, max_loss=None)  # These settings are not from a published recipe.
