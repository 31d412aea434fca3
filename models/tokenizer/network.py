"""Defines the tokenizer, an autoencoder that turns each patch of each frame into one integer id.

Clips are (B, T, 3, H, W) in [-1, 1], and no frame's result depends on a later frame.
"""

from typing import Annotated, NamedTuple

from einops import rearrange
from pydantic import Field, PositiveInt
from torch import Tensor, nn

from ds_train.errors import UserError
from ds_train.models.common.norm import LayerNorm
from ds_train.models.common.sizes import check_sides
from ds_train.models.tokenizer.quantizer import Quantizer
from ds_train.models.tokenizer.transformer import Transformer
from ds_train.registry import MODELS

ID_BITS = 31
"""Ids must fit in this many bits, since token files store them as int32."""


class Tokenized(NamedTuple):
    """The result of encoding and decoding a clip."""

    video: Tensor
    """The reconstruction, which is not clamped."""
    ids: Tensor
    """The token ids, as int64 (B, T, H / patch_size, W / patch_size)."""


@MODELS.register_module()
class FSQTokenizer(nn.Module):
    """A transformer encoder and decoder, with finite scalar quantisation (FSQ) between them.

    Each patch becomes `latent_dim` numbers, and each number is rounded to one of `num_bins` levels.
    """

    def __init__(
        self,
        patch_size: PositiveInt = 4,
        embed_dim: PositiveInt = 32,
        num_heads: PositiveInt = 8,
        hidden_dim: Annotated[int, Field(ge=2)] = 128,
        num_blocks: PositiveInt = 4,
        latent_dim: Annotated[int, Field(ge=1, le=ID_BITS)] = 5,
        num_bins: Annotated[int, Field(ge=2, le=2**16)] = 4,
    ) -> None:
        super().__init__()
        if embed_dim % 2 or embed_dim % num_heads:
            raise UserError(f"embed_dim={embed_dim} must be even, and a multiple of num_heads={num_heads}.")
        self.patch_size, self.quantizer = patch_size, Quantizer(latent_dim, num_bins)
        self.vocabulary = num_bins**latent_dim
        """The number of distinct ids."""
        if self.vocabulary > 2**ID_BITS:
            raise UserError(
                f"num_bins ** latent_dim is {self.vocabulary:,} ids, and the limit is 2 ** {ID_BITS}."
            )
        pixels, sizes = 3 * patch_size**2, (embed_dim, num_heads, hidden_dim, num_blocks)
        self.encoder = Transformer(pixels, *sizes)
        self.latent_norm, self.to_latent = LayerNorm(embed_dim), nn.Linear(embed_dim, latent_dim)
        self.decoder = Transformer(latent_dim, *sizes)
        self.to_pixels = nn.Linear(embed_dim, pixels)

    def forward(self, video: Tensor) -> Tokenized:
        levels, ids = self.quantizer.quantize(self.latents(video))
        return Tokenized(self._decode_levels(levels), ids)

    def encode(self, video: Tensor) -> Tensor:
        """Return a clip's token ids, (B, T, H / patch_size, W / patch_size)."""
        return self.quantizer.quantize(self.latents(video))[1]

    def decode(self, ids: Tensor) -> Tensor:
        """Return the clip that token ids stand for. It is not clamped."""
        return self._decode_levels(self.quantizer.levels(ids))

    def latents(self, video: Tensor) -> Tensor:
        """Return the encoder's output before quantisation, (B, T, rows, columns, latent_dim)."""
        if video.ndim != 5 or video.shape[2] != 3:
            raise UserError(f"FSQTokenizer takes clips (B, T, 3, H, W), and got {tuple(video.shape)}.")
        self.check_size(*video.shape[3:])
        size = self.patch_size
        patches = rearrange(video, "b t c (h i) (w j) -> b t h w (c i j)", i=size, j=size)
        return self.to_latent(self.latent_norm(self.encoder(patches)))

    def _decode_levels(self, levels: Tensor) -> Tensor:
        patches = self.to_pixels(self.decoder(levels))
        return rearrange(patches, "b t h w (c i j) -> b t c (h i) (w j)", c=3, i=self.patch_size).float()

    def check_size(self, height: int, width: int) -> None:
        check_sides("FSQTokenizer", height, width, self.patch_size)
