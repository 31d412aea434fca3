"""The video tokenizer of TinyWorlds: a space-time transformer with finite scalar quantisation."""

from ds_train.models.tokenizer import original  # noqa: F401 (registers the format)
from ds_train.models.tokenizer.network import FSQTokenizer
from ds_train.models.tokenizer.task import VideoTokenizer

__all__ = ["FSQTokenizer", "VideoTokenizer"]
