"""`target=llama.cpp`: its grids and mixes from training to the file, with llama.cpp as the judge."""

import json
import shutil
from unittest import mock

import gguf
import pytest
import torch

import hwqat
from e2e.test_llama_cpp import CHUNKS, CONTEXT, llama, perplexity, their_predictions
from hwqat.config.schema import Quantization
from hwqat.grids.schemes import MIXES
from hwqat.layers.qat_linear import QatLinear
from hwqat.sources.source import ModelSource
from hwqat.targets.assigning import assign
from hwqat.targets.gguf import runtime
from hwqat.targets.gguf.blocks import BLOCK_SCHEMES
from hwqat.testing import make_model
from shortcuts import load_for_inference

pytestmark = pytest.mark.runtimes
needs_llama_cpp = pytest.mark.skipif(
    not shutil.which("llama-perplexity"), reason="llama.cpp is not on the PATH"
)
WIDE = {"hidden_size": 256, "intermediate_size": 256, "initializer_range": 0.05}
SHORT = (
    "target=llama.cpp",
    "objective=labels",
    "train.steps=2",
    "train.save_every=0",
    "quant.calibration_tokens=256",
)
NAMES = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, 80)


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    return make_model(tmp_path_factory.mktemp("wide"), num_hidden_layers=1, **WIDE)


def tensors(path):
    return {tensor.name: tensor for tensor in gguf.GGUFReader(path).tensors}


@needs_llama_cpp
@pytest.mark.parametrize("scheme", [*sorted({*BLOCK_SCHEMES} - {"q8_0"}), *MIXES])
def test_the_file_holds_the_trained_weights_and_llama_cpp_finds_our_perplexity(
    run, assets, trained, wide, scheme
):
    made = run("qat", f"model={wide}", f"quant.scheme={scheme}", *SHORT)
    file, model = made.folder / "model.gguf", trained()
    stored, seen = tensors(file), 0
    for name, layer in model.named_modules():
        if isinstance(layer, QatLinear):
            tensor = stored[f"{NAMES.get_name(name)}.weight"]
            theirs = torch.tensor(gguf.dequantize(tensor.data, tensor.tensor_type))
            if name.endswith(("q_proj", "k_proj")):
                theirs = theirs.view(-1, 32, 2, 256).transpose(1, 2).reshape(theirs.shape)
            assert torch.equal(
                theirs, layer.kernels.decode(layer.encoded(layer.weight, None, layer.kernels, False))
            )
            seen += 1
    assert seen == 7
    ids, scores = their_predictions(file, assets.text)
    ours = model(ids.view(CHUNKS, CONTEXT)).logits[:, CONTEXT // 2 : -1].detach().log_softmax(-1)
    assert perplexity(ids, scores) == pytest.approx(perplexity(ids, ours), rel=0.01)
    assert (made.report.target.path, made.report.target.bytes) == (str(file), file.stat().st_size)
    assert made.report.target.checked_by.startswith("llama.cpp")
    assert made.report.quality.calibrated.kl < made.report.quality.ptq.kl


@needs_llama_cpp
@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("llama", {"num_hidden_layers": 17, "intermediate_size": 96, "tie_word_embeddings": False}),
        ("llama", {"num_hidden_layers": 17, "hidden_size": 64}),
        ("mixtral", {"num_hidden_layers": 3, "num_local_experts": 8}),
    ],
)
def test_a_mix_has_llama_quantizes_types(tmp_path, family, changes):
    source = make_model(tmp_path / "source", family, **WIDE | changes)
    hwqat.export(source, "gguf", tmp_path / "float.gguf")
    for mix in MIXES:
        llama("quantize", tmp_path / "float.gguf", tmp_path / "theirs.gguf", mix, 1)
        theirs, ours = (
            tensors(tmp_path / "theirs.gguf"),
            assign(ModelSource(source), Quantization(scheme=mix)),
        )
        for key in ours.schemes.keys() - ours.structure.ties.keys():
            stack = (
                f"blk.{key.split('.')[2]}.ffn_{key.split('_')[-2].split('.')[-1]}_exps.weight"
                if "experts" in key
                else ""
            )
            name = stack or NAMES.get_name(key, try_suffixes=(".weight",))
            assert ours.schemes[key].name == theirs[name].tensor_type.name.lower(), (mix, key)


def test_a_run_takes_the_runtimes_default_and_leaves_what_ollama_needs(run, assets, monkeypatch):
    monkeypatch.setenv("PATH", "")
    made = run("qat", *SHORT)
    assert made.report.plan.decisions["scheme"].startswith("q4_k_m; ")
    assert gguf.GGUFReader(made.folder / "model.gguf").fields["general.file_type"].contents() == 15
    assert "\nFROM ./model.gguf\n" in (made.folder / "Modelfile").read_text()
    assert json.loads((made.folder / "report.json").read_text())["target"]["checked_by"] is None
    assert any("not on the PATH" in note for note in made.report.plan.notes)
    # Its model/ is packed, and opens like any other.
    assert made.report.quality.result.bytes < made.report.quality.float.bytes / 4
    hwqat.export(made.model, "gguf", made.folder / "again.gguf")
    assert (made.folder / "again.gguf").read_bytes() == (made.folder / "model.gguf").read_bytes()
    measured = run("eval", f"model={made.model}").report.quality.result
    assert measured.bytes == made.report.quality.result.bytes
    assert run("quantize", f"model={made.model}", "quant.init=rtn").report.quality.result.kl < 0.01
    run("qat", *SHORT[1:], f"output_dir={made.folder}", overwrite=True)
    assert [path.name for path in made.folder.glob("*.gguf")] == ["again.gguf"]


@pytest.mark.parametrize("failure", [hwqat.RunError("no library"), KeyboardInterrupt()])
def test_a_runtime_that_fails_costs_neither_the_new_model_nor_the_last_result(run, monkeypatch, failure):
    settings = "target=llama.cpp", "quant.init=rtn", "data.eval=null"
    folder = run("quantize", *settings, "quant.scheme=q8_0").folder
    before = (folder / "model.gguf").read_bytes()
    monkeypatch.setattr(runtime, "missing_program", lambda: None)
    monkeypatch.setattr(runtime, "predict", mock.Mock(side_effect=failure))
    with pytest.raises(type(failure)):
        run("quantize", *settings, "quant.scheme=q5_0", f"output_dir={folder}", overwrite=True)
    assert (folder / "model.gguf").read_bytes() == before
    names = [ModelSource(str(folder / name)).assignment.main.name for name in ("model", "model.kept")]
    assert names == ["q8_0", "q5_0"]


def test_training_rounds_inputs_in_llama_cpps_blocks(run, trained, wide):
    run("qat", f"model={wide}", "quant.scheme=q4_k", "quant.layers=up_proj=q4_0", *SHORT)
    mlp, x = trained().model.layers[0].mlp, torch.randn(3, 256, generator=torch.Generator().manual_seed(0))
    q8_0 = torch.tensor(gguf.dequantize(gguf.quantize(x.numpy(), 8), 8))
    torch.testing.assert_close(mlp.up_proj.kernels.round_input(x), q8_0, rtol=1e-3, atol=0)
    steps = mlp.gate_proj.kernels.round_input(x) / x.abs().amax(1, keepdim=True) * 127
    torch.testing.assert_close(steps, steps.round(), rtol=0, atol=1e-3)


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("quant.scheme=w4a8", r"cannot run w4a8.* It runs q4_0, .*iq4_nl.*q4_k_m"),
        ("quant.layers=up_proj=q4_k", "group of 256 does not divide"),
        ("quant.layers=up_proj=q4_k_m", "is a mix"),
        ("quant.symmetric=false", "has offsets"),
    ],
)
def test_what_llama_cpp_cannot_run_is_refused_in_the_plan(run, setting, message):
    with pytest.raises(hwqat.UserError, match=message):
        run("qat", *SHORT, setting, dry_run=True)


def test_a_family_without_a_gguf_form_is_refused_as_a_target_but_can_have_the_grids(run, tmp_path):
    source = make_model(tmp_path / "source", "opt")
    with pytest.raises(hwqat.UserError, match="not opt"):
        run("qat", f"model={source}", *SHORT, dry_run=True)
    made = run("quantize", f"model={source}", "quant.scheme=q5_1", "quant.calibration_tokens=256")
    assert made.report.quality.result.kl < 0.05
    assert (
        load_for_inference(made.model).module.model.decoder.layers[0].fc1.kernels.grid.scheme.name == "q5_1"
    )


@needs_llama_cpp
@pytest.mark.parametrize(
    ("settings", "kind", "change"),
    [
        ("quant.scheme=w4a8", "Q4_0", "rounds activations and some scales otherwise"),
        ("quant.scheme=w5a16 quant.group_size=64", "Q5_0", "rounds some scales otherwise"),
        ("quant.scheme=w8a16 quant.positive_scales=true", "Q8_0", "at a KL of"),
    ],
)
def test_a_symmetric_model_goes_to_gguf_with_its_codes(run, tmp_path, capsys, settings, kind, change):
    made = run("quantize", "quant.init=rtn", "data.eval=null", *settings.split())
    hwqat.export(made.model, "gguf", tmp_path / "m.gguf")
    assert change in capsys.readouterr().err
    tensor = tensors(tmp_path / "m.gguf")["blk.0.ffn_up.weight"]
    ours = load_for_inference(made.model, native=False).module.model.layers[0].mlp.up_proj.weight
    assert tensor.tensor_type.name == kind
    torch.testing.assert_close(
        torch.tensor(gguf.dequantize(tensor.data, tensor.tensor_type)), ours, rtol=2**-11, atol=0
    )
