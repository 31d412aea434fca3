"""The TinyWorlds recipe with the Muon optimizer.

As in TinyWorlds, the two embeddings and the pixel head are still trained with AdamW.
"""

_base_ = ["tinyworlds.py"]

optim = dict(type="Muon", groups=[dict(match="*.embed", muon=False), dict(match="to_pixels", muon=False)])
