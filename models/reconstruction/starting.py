"""The last touches to a new run's weights, once the files are loaded."""

import logging
from collections.abc import Set

from torch import Tensor, nn

from ds_train.errors import UserError, first_few
from ds_train.models.reconstruction.networks.robo3r import Robo3R

log = logging.getLogger(__name__)

_SOURCES = "Put Pi3's file first in init_from, or name a DINOv2 model in task.encoder_weights"


def finish(model: Robo3R, loaded: Set[Tensor]) -> None:
    def absent(module: nn.Module) -> list[str]:
        return [name for name, each in module.named_parameters() if each not in loaded]

    if lacking := absent(model.encoder):
        if loaded:
            raise UserError(f"init_from leaves the encoder's {first_few(lacking)} random. {_SOURCES}.")
        if not any(each.requires_grad for each in model.encoder.parameters()):
            log.warning("The encoder is random and frozen. %s, or thaw it in optim.groups.", _SOURCES)
    for part in model.parts:
        if absent(head := model.get_submodule(f"{part}_point_head")):
            head.load_state_dict(model.point_head.state_dict())
            if loaded:
                log.info("%s_point_head starts as a copy of point_head.", part)
    if model.joints and model.robot_qpos_encoder.revive():
        log.info(
            "The state encoder's matrices were 0 and could not learn. They start anew, at the same output."
        )
