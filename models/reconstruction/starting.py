"""Finishes a new run's initial weights, after all pretrained files are loaded."""

import logging
from collections.abc import Set

from torch import Tensor, nn

from ds_train.errors import UserError, first_few
from ds_train.models.reconstruction.networks.robo3r import Robo3R

log = logging.getLogger(__name__)

_ADVICE = "Put Pi3's file first in init_from, or name a DINOv2 model in task.encoder_weights"


def finish_initial_weights(model: Robo3R, loaded: Set[Tensor]) -> None:
    """Check that the encoder is pretrained, and initialise what the files did not set.

    `loaded` has the tensors that files set. A part's point head that is not among them starts as a copy of
    the whole scene's. A state encoder whose matrices are 0 is reinitialised, without changing its output.
    """

    def not_loaded(module: nn.Module) -> list[str]:
        return [name for name, parameter in module.named_parameters() if parameter not in loaded]

    if missing := not_loaded(model.encoder):
        if loaded:
            raise UserError(f"init_from leaves the encoder's {first_few(missing)} random. {_ADVICE}.")
        if not any(parameter.requires_grad for parameter in model.encoder.parameters()):
            log.warning("The encoder is random and frozen. %s, or unfreeze it in optim.groups.", _ADVICE)
    for part in model.parts:
        if not_loaded(head := model.get_submodule(f"{part}_point_head")):
            head.load_state_dict(model.point_head.state_dict())
            if loaded:
                log.info("%s_point_head starts as a copy of point_head.", part)
    if model.joints and model.robot_qpos_encoder.reinitialise_if_zero():
        log.info("The state encoder's matrices were 0 and could not learn, so they are reinitialised.")
