"""The TinyWorlds recipe with Muon. As there, the two embeddings and the pixel head stay with AdamW."""

_base_ = ["tinyworlds.py"]

optim = dict(type="Muon", groups=[dict(match="*.embed", muon=False), dict(match="to_pixels", muon=False)])
