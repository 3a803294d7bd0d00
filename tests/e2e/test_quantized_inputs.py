"""Models that another tool quantized. Each is written here by its format's formula."""

import json
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

import hwqat
from hwqat.testing import make_model
from shortcuts import load_float

E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, 0, -0.5, -1, -1.5, -2, -3, -4, -6])


def rewrite(folder, tensors, settings):
    save_file(
        {key: x.contiguous() for key, x in tensors.items()},
        Path(folder, "model.safetensors"),
        {"format": "pt"},
    )
    config = Path(folder, "config.json")
    config.write_text(json.dumps(json.loads(config.read_text()) | {"quantization_config": settings}))


def fp8(folder, run):
    tensors, expected = load_file(Path(make_model(folder), "model.safetensors")), {}
    for key in [key for key in tensors if key.endswith("_proj.weight")]:
        blocks = tensors[key].unflatten(0, (-1, 32)).unflatten(2, (-1, 32))
        scales = blocks.abs().amax((1, 3), keepdim=True) / 448
        codes = (blocks / scales).to(torch.float8_e4m3fn)
        expected[key] = (codes.float() * scales).view(tensors[key].shape)
        tensors |= {key: codes.view(tensors[key].shape), f"{key}_scale_inv": scales[:, 0, :, 0]}
    rewrite(
        folder,
        tensors,
        {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [32, 32]},
    )
    return expected


def mxfp4(folder, run):
    tensors, expected = load_file(Path(make_model(folder, "gpt_oss", head_dim=16), "model.safetensors")), {}
    chance = torch.Generator().manual_seed(0)
    for key in [key for key in tensors if key.endswith("_proj")]:
        experts, inputs, outputs = tensors.pop(key).shape
        codes = torch.randint(16, (experts, outputs, inputs // 32, 32), generator=chance)
        exponents = torch.randint(120, 124, codes.shape[:-1], generator=chance)
        expected[key] = (E2M1[codes] * 2.0 ** (exponents[..., None] - 127)).flatten(2).mT
        tensors[f"{key}_blocks"] = (codes[..., ::2] | codes[..., 1::2] << 4).byte()
        tensors[f"{key}_scales"] = exponents.byte()
    rewrite(
        folder,
        tensors,
        {"quant_method": "mxfp4", "modules_to_not_convert": ["lm_head", "model.layers.*.self_attn"]},
    )
    return expected


def compressed(folder, run):
    """In two schemes, and with activations."""
    made = run(
        "quantize", "quant.scheme=w4a8", "quant.layers=down_proj=w8a16", "quant.init=rtn", "data.train=null"
    )
    expected = load_float(made.model).state_dict()
    Path(made.model).rename(folder)
    config = json.loads((folder / "config.json").read_text())
    del config["hwqat"]
    (folder / "config.json").write_text(json.dumps(config))
    return expected


@pytest.mark.parametrize("write", [fp8, mxfp4, compressed])
def test_it_is_read_as_the_float_model_with_a_note(run, tmp_path, write):
    expected = write(folder := tmp_path / "source", run)
    state = load_float(folder).state_dict()
    assert all(state[key].equal(x) for key, x in expected.items())
    finished = run("quantize", f"model={folder}", "quant.scheme=q8_0", "quant.init=rtn", "data.train=null")
    assert any("It is read as the float model" in note for note in finished.report.plan.notes)
    assert 0 < finished.report.quality.result.kl < 1e-2
    assert json.loads(Path(finished.model, "config.json").read_text())["hwqat"]["scheme"] == "q8_0"


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"quant_method": "bitsandbytes"}, r"quantized with bitsandbytes.*\.dequantize\(\)"),
        (
            {"quant_method": "compressed-tensors", "transform_config": {"config_groups": {}}},
            "rotated or sparse",
        ),
    ],
)
def test_another_is_refused_with_the_remedy(run, tmp_path, settings, message):
    rewrite(make_model(tmp_path / "source"), {"a": torch.ones(1)}, settings)
    with pytest.raises(hwqat.UserError, match=message):
        run("quantize", f"model={tmp_path / 'source'}", dry_run=True)
