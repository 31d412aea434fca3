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


class TheirConfig:
    """TinyWorlds pickles objects of its own classes into its config."""


def tinyworlds(folder, *, single=False, prefix=""):
    """A checkpoint folder of TinyWorlds, or the single file of its earlier layout."""
    case = CASE.parent / "tokenizer"
    state = {prefix + name: each for name, each in load_file(case / "weights.safetensors").items()}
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
    """Three slots, of which the middle one is the newest. Only its EMA has the reference weights."""
    state = load_file(CASE.parent / "rvd/weights.safetensors")
    other = {key: each + 1 for key, each in state.items()}
    folder.mkdir()
    for slot, step in enumerate([12_000, 16_000, 8_000]):
        content = {"step": step, "model": other, "ema": state if slot == 1 else other}
        torch.save(content, folder / f"{name}_{slot}.pt")
    return folder
