"""`init_from` loads what a model's own library would load, or says why it cannot."""

import json
import math
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import save_file
from torch import nn

from ds_train.config.schema import InitFrom
from ds_train.errors import UserError
from ds_train.storage.tensor_files import DTYPES, TensorFile
from ds_train.weights.sources import open_model
from ds_train.weights.warm_start import warm_start


def started(module, path, **options):
    warm_start({"main": module}, [InitFrom(path=str(path), **options)], set())
    return module


def assert_same(module, expected):
    torch.testing.assert_close(module.state_dict(), expected.state_dict(), rtol=0, atol=0)


def vivit(kind="VivitModel", **changes):
    import transformers

    sizes = dict(hidden_size=16, intermediate_size=8, num_hidden_layers=1, num_attention_heads=2)
    config = transformers.VivitConfig(image_size=8, num_frames=4, tubelet_size=[2, 4, 4], **sizes, **changes)
    model = getattr(transformers, kind)(config)
    for parameter in model.parameters():
        parameter.data.normal_()
    return model


def test_a_transformers_model_gets_what_from_pretrained_gives_it(tmp_path):
    (saved := vivit()).save_pretrained(tmp_path, max_shard_size="4KB")
    index = tmp_path / "model.safetensors.index.json"
    assert json.loads(index.read_text())["weight_map"].keys() != saved.state_dict().keys()
    expected = type(saved).from_pretrained(tmp_path)
    assert_same(started(vivit(), tmp_path), expected)
    assert_same(started(vivit(), index), expected)
    wrapper = nn.ModuleDict({"backbone": vivit(), "head": nn.Linear(16, 2)})
    assert_same(started(wrapper, tmp_path, prefixes={"": "backbone."}).backbone, expected)


def test_a_transformers_base_fills_a_classifier_and_a_changed_head_is_named(tmp_path):
    (base := vivit()).pooler = None
    base.save_pretrained(tmp_path / "base")
    assert_same(started(vivit("VivitForVideoClassification"), tmp_path / "base").vivit, base)

    (saved := vivit("VivitForVideoClassification", num_labels=5)).save_pretrained(tmp_path / "five")
    three = vivit("VivitForVideoClassification", num_labels=3)
    with pytest.raises(UserError, match=r"classifier.weight \(5, 16\) for \(3, 16\)"):
        started(three, tmp_path / "five")
    assert_same(started(three, tmp_path / "five", skip_mismatched=True).vivit, saved.vivit)


def test_what_a_transformers_file_does_not_give_stays_as_it_is(tmp_path):
    from transformers import BartConfig, BartForConditionalGeneration

    sizes = {
        f"{side}_{size}": 1
        for side in ("encoder", "decoder")
        for size in ("layers", "attention_heads", "ffn_dim")
    }
    saved = BartForConditionalGeneration(
        BartConfig(vocab_size=8, d_model=4, max_position_embeddings=4, **sizes)
    )
    saved.save_pretrained(
        tmp_path, state_dict={k: v for k, v in saved.state_dict().items() if "logits_bias" not in k}
    )
    model = BartForConditionalGeneration(saved.config)
    model.resize_token_embeddings(12, mean_resizing=False)
    embedding, _ = model.lm_head.weight.clone(), model.final_logits_bias.fill_(3)
    started(model, tmp_path, skip_mismatched=True)
    assert model.lm_head.weight.equal(embedding) and model.final_logits_bias.eq(3).all()
    assert_same(model.model.encoder.layers, saved.model.encoder.layers)


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("save", [torch.save, save_file])
def test_an_old_weight_norm_file_loads_as_torch_loads_it(tmp_path, save):
    def net(norm):
        return nn.Sequential(norm(nn.Conv1d(2, 3, 3)), nn.BatchNorm1d(3), nn.Linear(3, 3))

    state = net(nn.utils.weight_norm).state_dict()
    save(state, path := tmp_path / ("old.pt" if save is torch.save else "old.safetensors"))
    (expected := net(nn.utils.parametrizations.weight_norm)).load_state_dict(state)
    assert_same(started(net(nn.utils.parametrizations.weight_norm), path), expected)


class Versioned(nn.Linear):
    """Its first version stored the weight negated."""

    _version = 2

    def _load_from_state_dict(self, state, prefix, metadata, *rest):
        if metadata.get("version", 1) < 2:
            state[prefix + "weight"] = -state[prefix + "weight"]
        super()._load_from_state_dict(state, prefix, metadata, *rest)

    def get_extra_state(self):
        return {"note": getattr(self, "note", None)}

    def set_extra_state(self, state):
        self.note = state["note"]


@pytest.mark.parametrize("version", [1, 2])
def test_a_modules_own_loading_code_sees_the_files_version_and_extra_state(tmp_path, version):
    (saved := Versioned(2, 2)).note = "kept"
    state = nn.ModuleDict({"old": saved}).state_dict()
    state._metadata["old"]["version"] = version
    torch.save({"model": state}, tmp_path / "file.pt")
    loaded = started(
        nn.ModuleDict({"new": Versioned(2, 2)}), tmp_path / "file.pt", prefixes={"old.": "new."}
    ).new
    assert loaded.weight.equal(saved.weight if version == 2 else -saved.weight) and loaded.note == "kept"


def quantise(weight, dtype, rows, columns):
    """Return the codes, a scale for each block, and the values that they stand for."""
    largest = 127 if dtype == torch.int8 else 448
    codes, meant = torch.empty(weight.shape, dtype=dtype), torch.empty_like(weight)
    scales = torch.empty(math.ceil(weight.shape[0] / rows), math.ceil(weight.shape[1] / columns))
    for row in range(len(scales)):
        for column in range(scales.shape[1]):
            block = slice(row * rows, (row + 1) * rows), slice(column * columns, (column + 1) * columns)
            scales[row, column] = scale = weight[block].abs().max() / largest
            codes[block] = (weight[block] / scale).round().to(dtype)
            meant[block] = codes[block].float() * scale
    return codes, scales, meant


FP8 = torch.float8_e4m3fn


@pytest.mark.parametrize(
    ("dtype", "block", "companions"),
    [
        (torch.int8, (1, 192), lambda scales: {"weight_scale": scales}),
        (torch.int8, (1, 32), lambda scales: {"weight_scale": scales, "input_scale": torch.ones(1)}),
        (
            torch.int8,
            (1, 192),
            lambda scales: {"SCB": scales[:, 0] * 127, "weight_format": torch.tensor(0).byte()},
        ),
        (FP8, (130, 192), lambda scales: {"scale_weight": scales[0, 0], "scale_input": torch.ones(())}),
        (FP8, (1, 64), lambda scales: {"scale_weight": scales[..., None]}),
        (FP8, (128, 128), lambda scales: {"weight_scale_inv": scales}),
    ],
    ids=["rows", "groups", "bitsandbytes", "one scale", "blocks of a row", "blocks cut short"],
)
def test_quantised_weights_are_their_codes_times_their_scales(tmp_path, dtype, block, companions):
    codes, scales, meant = quantise(torch.randn(130, 192) * torch.rand(130, 1), dtype, *block)
    layer = {"weight": codes, "bias": torch.ones(130), **companions(scales)}
    save_file({f"old.{name}": tensor for name, tensor in layer.items()}, path := tmp_path / "q.safetensors")
    net = nn.Sequential(nn.Linear(192, 130), nn.Linear(130, 1))
    torch.testing.assert_close(started(net, path, prefixes={"old.": "0."})[0].weight, meant)


def test_zero_points_plain_fp8_and_torchs_own_quantised_tensors_load(tmp_path):
    codes = torch.arange(4).view(2, 2)
    files = {
        "zero.safetensors": {
            "weight": (2 * codes + 3).byte(),
            "weight_scale": torch.tensor(0.5),
            "weight_zero_point": torch.tensor(3).byte(),
        },
        "plain.safetensors": {"weight": codes.to(FP8)},
        "torch.pt": {"weight": torch.quantize_per_tensor(codes.float(), 0.5, 3, torch.qint8)},
    }
    for name, tensors in files.items():
        (torch.save if name.endswith(".pt") else save_file)(tensors, tmp_path / name)
        assert started(nn.Linear(2, 2, bias=False), tmp_path / name).weight.equal(codes.float())


def test_a_network_that_is_quantised_itself_gets_the_codes(tmp_path):
    tensors = {"weight": torch.tensor([[3, -4]], dtype=torch.int8), "weight_scale": torch.tensor([0.5])}
    save_file(tensors, path := tmp_path / "q.safetensors")
    net = nn.Sequential(nn.Module())
    for name, tensor in tensors.items():
        net[0].register_buffer(name, torch.zeros_like(tensor))
    torch.testing.assert_close(started(net, path, prefixes={"": "0."})[0].state_dict(), tensors)


@pytest.mark.parametrize(
    "tensors",
    [
        {"weight": torch.ones(2, 2, dtype=torch.int8)},
        {"weight": torch.ones(2, 2).to(FP8), "weight_scale_of_a_new_kind": torch.ones(1)},
        {"weight": torch.ones(2, 2).to(FP8), "weight_scale": torch.ones(3, 5)},
        {"qweight": torch.ones(1, 2, dtype=torch.int32), "scales": torch.ones(1, 2)},
        {
            "weight": torch.ones(2, 1).byte(),
            "weight_scale": torch.ones(2, 1),
            "weight_scale_2": torch.ones(()),
        },
    ],
    ids=["no scale", "unknown scale", "scales that do not fit", "packed", "pairs in a byte"],
)
def test_codes_that_cannot_be_decoded_are_refused_even_in_part(tmp_path, tensors):
    save_file(tensors | {"bias": torch.ones(2)}, path := tmp_path / "q.safetensors")
    with pytest.raises(UserError, match=r"quantised.*dequantise it"):
        started(nn.Linear(2, 2), path, partial=True)


def test_every_dtype_that_the_library_writes_is_read(tmp_path):
    tensors = {name: torch.tensor([[1.0, 2], [4, 1]]).to(dtype) for name, dtype in DTYPES.items()}
    pairs = torch.tensor([[0x21, 0xF8]], dtype=torch.uint8).view(torch.float4_e2m1fn_x2)
    save_file(tensors | {"F4": pairs}, tmp_path / "all.safetensors")
    file = TensorFile(tmp_path / "all.safetensors")
    for name, tensor in tensors.items():
        assert file.read(name).dtype == tensor.dtype and file.read(name).tolist() == tensor.tolist()
    assert file.read("F4").tolist() == [[0.5, 1, 0, -6]]


@given(st.sampled_from([(2, 3), (3, 2)]), st.lists(st.integers(0, 63), min_size=4, max_size=4))
def test_six_bit_floats_follow_their_formula(tmp_path_factory, bits, codes):
    exponent_bits, mantissa_bits = bits
    entry = {"dtype": f"F6_E{exponent_bits}M{mantissa_bits}", "shape": [4], "data_offsets": [0, 3]}
    header, data = (
        json.dumps({"x": entry}).encode(),
        sum(code << 6 * place for place, code in enumerate(codes)),
    )
    path = tmp_path_factory.getbasetemp() / "six.safetensors"
    path.write_bytes(len(header).to_bytes(8, "little") + header + data.to_bytes(3, "little"))
    largest = {(2, 3): 7.5, (3, 2): 28.0}[bits]
    for code, value in zip(codes, TensorFile(path).read("x").tolist(), strict=True):
        exponent, mantissa = divmod(code % 32, 2**mantissa_bits)
        size = (2**mantissa_bits + mantissa) * 2 ** (exponent - 1) if exponent else mantissa
        top = (2 ** (mantissa_bits + 1) - 1) * 2 ** (2**exponent_bits - 2)
        assert value == pytest.approx((-1) ** (code // 32) * size / top * largest)


@pytest.mark.parametrize("subfolder", ["checkpoint-1000", "runs/v1.5/checkpoint-20"])
def test_any_subfolder_of_the_hub_is_a_source(tmp_path, monkeypatch, subfolder):
    """The hub's client gets the request, and applies its patterns to a trainer's files here."""
    import huggingface_hub
    from huggingface_hub.utils import filter_repo_objects

    names = "pytorch_model.bin", "optimizer.pt", "training_args.bin", "deeper/model.safetensors"
    served = ["model.safetensors", *(f"{subfolder}/{name}" for name in names)]

    def snapshot_download(repository, **patterns):
        assert repository == "owner/model"
        for name in filter_repo_objects(served, **patterns):
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            torch.save({name: torch.ones(1)}, tmp_path / name)
        return tmp_path

    monkeypatch.setattr(huggingface_hub, "snapshot_download", snapshot_download)
    wanted = f"{subfolder}/pytorch_model.bin"
    assert list(open_model(f"owner/model/{subfolder}").nets[""]) == [wanted]
    assert [path.relative_to(tmp_path) for path in tmp_path.rglob("*") if path.is_file()] == [Path(wanted)]


def test_a_trainers_folder_gives_the_model_and_not_its_other_files(tmp_path):
    for name in ("pytorch_model.bin", "training_args.bin"):
        torch.save({name: torch.ones(1)}, tmp_path / name)
    assert list(open_model(tmp_path).nets[""]) == ["pytorch_model.bin"]
