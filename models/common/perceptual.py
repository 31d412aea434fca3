"""Wraps LPIPS, a perceptual distance that compares two pictures by a pretrained network's features."""

import pickle
import warnings
from pathlib import Path
from typing import Literal, Self

import safetensors.torch
import torch
from torch import Tensor, nn

from ds_train.errors import UserError
from ds_train.registry import MODELS

_WEIGHT_NAMES = {"vgg": "VGG16_Weights.IMAGENET1K_V1", "alex": "AlexNet_Weights.IMAGENET1K_V1"}


@MODELS.register_module()
class LPIPS(nn.Module):
    """The frozen LPIPS network of the `lpips` package, for use as a loss or a metric.

    `net` chooses the backbone, and `weights` is a file with torchvision's state dict for it. Without that
    file, torchvision downloads the weights.
    """

    checkpointable = True

    def __init__(self, net: Literal["vgg", "alex"] = "vgg", weights: Path | None = None) -> None:
        import lpips  # This package imports torchvision and SciPy, which takes seconds.

        super().__init__()
        # Smaller pictures shrink to nothing in the backbone.
        self.smallest_side = {"vgg": 16, "alex": 31}[net]
        with warnings.catch_warnings(action="ignore"):  # lpips calls torchvision in a deprecated way.
            self.distance = lpips.LPIPS(net=net, pnet_rand=True, verbose=False)
        self.requires_grad_(False).eval()
        # On the meta device only the shapes are needed, so nothing is downloaded or read.
        if next(self.parameters()).untyped_storage().device.type == "meta":
            return
        features = _download_backbone(net) if weights is None else _read_state_dict(Path(weights))
        # The package's keys are "slice2.5.weight" for torchvision's "features.5.weight".
        expected = self.distance.net.state_dict()
        found = {key: features.get(f"features.{key.partition('.')[2]}", torch.empty(0)) for key in expected}
        if any(found[key].shape != expected[key].shape for key in expected):
            raise UserError(f"{weights} is not torchvision's {_WEIGHT_NAMES[net]}, which net={net!r} needs.")
        self.distance.net.load_state_dict(found)

    def train(self, mode: bool = True) -> Self:
        return super().train(False)  # LPIPS stays in eval mode, because its heads contain dropout.

    def forward(self, first: Tensor, second: Tensor) -> Tensor:
        """Return the distances (N,) between two sets of pictures (N, 3, H, W) in [-1, 1]."""
        return self.distance(first, second).flatten().float()


def _download_backbone(net: str) -> dict[str, Tensor]:
    import torchvision

    weights = torchvision.models.get_weight(_WEIGHT_NAMES[net])
    try:
        return weights.get_state_dict(progress=False, check_hash=True, weights_only=True)
    except (OSError, RuntimeError) as error:
        raise UserError(
            f"cannot download the LPIPS backbone ({error}). Fetch {weights.url} on another machine and "
            "name that file in `weights`, or set this key to None to do without LPIPS."
        ) from None


def _read_state_dict(path: Path) -> dict[str, Tensor]:
    try:
        if path.suffix == ".safetensors":
            return safetensors.torch.load_file(path)
        return dict(torch.load(path, map_location="cpu", weights_only=True))
    except OSError as error:
        raise UserError(f"{path} cannot be read: {error.strerror or error}.") from None
    except (EOFError, RuntimeError, TypeError, pickle.UnpicklingError, safetensors.SafetensorError):
        raise UserError(f"{path} is not a state dict of plain tensors.") from None
