"""Write small scenes, and weight files in the layouts of Pi3 and Robo3R made from the reference weights."""

import json
import re
import shutil

import torch
from safetensors.torch import load_file

from ds_train.models.reconstruction import write_scenes
from tests.support.vectors import SHIPPED

SIZE = (42, 56)
WEIGHTS, IO = (load_file(SHIPPED / f"robo3r/{name}.safetensors") for name in ("weights", "io"))
MODEL = {"type": "Robo3R", **json.loads((SHIPPED / "robo3r/case.json").read_text())["model"]}
NOT_IN_PI3 = re.compile(r"robot_|object_|table_|keypoint_|scale_|abs_pose|camera_token|camera_intrinsics")


def scenes(folder, count=2, *, without=(), frames=2, cameras=3, **settings):
    write_scenes(folder, count, frames=frames, cameras=cameras, **settings)
    for name in without:
        for path in list(folder.glob(f"*/{name}")):
            shutil.rmtree(path)
    return folder


def pi3_file(folder):
    """Write a Pi3 file in which only the `encoder.` and `image_` tensors equal the reference weights."""
    state = {
        name: tensor if name.startswith(("encoder.", "image_")) else tensor + 0.01
        for name, tensor in WEIGHTS.items()
        if not NOT_IN_PI3.match(name)
    }
    torch.save({"model": state | {"conf_head.proj.weight": torch.ones(196, 32)}}, folder / "pi3.pth")
    return folder / "pi3.pth"


def robo3r_file(folder, **changed):
    state = {name: tensor for name, tensor in WEIGHTS.items() if not name.startswith("encoder.")}
    rest = {"optimizer": {"state": {}}, "epoch": 3, "step_in_epoch": 5, "train_step": 100}
    torch.save({"model": state | changed, **rest}, folder / "franka_wQpos.pth")
    return folder / "franka_wQpos.pth"
