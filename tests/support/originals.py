"""Files in the original WF-VAE project's layouts, made from the reference weights."""

import json

import torch
from safetensors.torch import load_file, save_file

from tests.support.jobs import ROOT

CASE = ROOT / "tests/reference/vectors/wfvae"
WEIGHTS, CRITIC, IO = (load_file(CASE / f"{name}.safetensors") for name in ("weights", "discriminator", "io"))
CONFIG = json.loads((CASE / "case.json").read_text())["model"] | {"_class_name": "WFVAEModel"}


def exported(folder):
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(CONFIG))
    save_file(WEIGHTS, folder / "diffusion_pytorch_model.safetensors")
    return folder


def training_file(path, live, ema):
    content = {
        "current_step": 10,
        "state_dict": {"gen_model": live, "dics_model": CRITIC | {"logvar": torch.zeros(())}},
        "sampler_state": {"epoch": 0, "seed": 1, "current_index": 3},
        "ema_state_dict": {f"module.{name}": tensor for name, tensor in ema.items() if "wavelet" not in name},
    }
    torch.save(content, path)


@torch.no_grad()
def assert_is_the_reference_model(model):
    torch.testing.assert_close(
        model(IO["x"]).video, IO["recon_mode"], rtol=0, atol=1e-4 * max(1, IO["recon_mode"].abs().max())
    )
