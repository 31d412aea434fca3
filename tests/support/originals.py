"""Write the reference weights in the file layouts of the original WF-VAE, TinyWorlds and RVD projects."""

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


class TheirConfig:
    """Stand in for the classes whose objects TinyWorlds pickles into its config."""


def tinyworlds(folder, *, single=False, prefix=""):
    """Write a TinyWorlds checkpoint folder or, with `single`, the one file of its earlier layout."""
    case = CASE.parent / "tokenizer"
    state = {prefix + name: tensor for name, tensor in load_file(case / "weights.safetensors").items()}
    config = json.loads((case / "case.json").read_text())["model"]
    about = {"config": config | {"frame_size": 16, "context_length": 3, "more": TheirConfig()}, "step": 7}
    folder.mkdir()
    if single:
        torch.save({"model": state, "optimizer_state_dict": {}, **about}, path := folder / "sonic_step_7.pth")
        return path
    torch.save(state, folder / "model_state_dict.pt")
    torch.save({"state": {}, "param_groups": []}, folder / "optim_state_dict.pt")
    torch.save(about, folder / "state.pt")
    return folder


def rvd(folder, name="resnet-adam-noise-l1-city-d16-t12-residual-alFalse"):
    """Write three RVD checkpoints. Only the EMA of the middle, newest one has the reference weights."""
    state = load_file(CASE.parent / "rvd/weights.safetensors")
    other = {key: tensor + 1 for key, tensor in state.items()}
    folder.mkdir()
    for slot, step in enumerate([12_000, 16_000, 8_000]):
        content = {"step": step, "model": other, "ema": state if slot == 1 else other}
        torch.save(content, folder / f"{name}_{slot}.pt")
    return folder
