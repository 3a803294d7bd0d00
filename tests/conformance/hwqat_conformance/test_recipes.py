"""Every registered recipe's example, against the same run in fp32 on the CPU's reference kernels."""

import json
import math
import shutil

import pytest
from filelock import FileLock
from safetensors.torch import load_file, save_file

import hwqat
from hwqat.config.loading import load_config
from hwqat.config.schema import TrainingConfig
from hwqat.recipe import find_recipe, recipe_names
from hwqat.testing import make_model
from hwqat_conformance.updates import assert_same_update, example_of

EXACT = 1e-3  # relative, in fp32
ROUNDED = 0.02  # in bf16, or with quantized activations, which amplify a difference in the last bit
DRIFTED = 0.15  # once an update under QAT has flipped other codes; the update itself is checked too

SMALL_HEADS = {"head_dim": 32}
FAMILIES = {
    **{family: {"text_config": SMALL_HEADS} for family in ("qwen3_5", "qwen3_vl")},
    **dict.fromkeys(("nemotron_h", "gpt_oss"), SMALL_HEADS),
    "gemma4": {},
    "lfm2": {},
}


def outcome(name, device, config, folder):
    """What a run gave that does not depend on its speed."""
    report = hwqat.run(name, device, config | {"output_dir": str(folder)})
    figures = {}
    if (folder / "metrics.jsonl").exists():
        for row in map(json.loads, (folder / "metrics.jsonl").read_text().splitlines()):
            figures |= {f"{key} at step {row['step']}": row[key] for key in ("loss", "grad_norm")}
    if report.quality:
        figures["perplexity"] = report.quality.result.perplexity
    return {
        "figures": figures,
        "text": report.text,
        "plan": report.plan.decisions,
        "notes": report.plan.notes,
    }


def refusal_of(name, device, config, folder):
    """Why the plan refuses this device, if it does. Nothing else makes a recipe unsupported."""
    config = config | {"output_dir": str(folder)}
    try:
        hwqat.run(name, device, config, dry_run=True)
    except hwqat.UserError as refusal:
        hwqat.run(name, "cpu", config, dry_run=True)  # raises if the example itself is at fault
        return str(refusal)
    return None


def on_the_cpu(name, config, shared):
    shared.mkdir(exist_ok=True)
    path = shared / f"{name}.json"
    with FileLock(shared / f"{name}.lock"):
        if not path.exists():
            plain = config | {"quant.kernels": "reference"}
            if issubclass(find_recipe(name).config, TrainingConfig):
                outcome(name, "cpu", plain | {"optimizer.lr": 0}, shared / f"{name}.still")
            path.write_text(json.dumps(outcome(name, "cpu", plain, shared / name)))
    return json.loads(path.read_text())


@pytest.mark.parametrize("name", recipe_names())
def test_recipe(backend, name, assets, shared, tmp_path):
    # bf16 is what dtype=auto gives users where it is fast, and what vendors' packed kernels take.
    dtypes = dict.fromkeys(("fp32", *backend.capabilities.fast_dtypes))
    check_recipe(backend, name, example_of(name, assets), dtypes, shared, tmp_path)


@pytest.mark.parametrize("family", FAMILIES)
def test_family(backend, family, assets, shared, tmp_path):
    """`qat`, in the dtype that users get."""
    with FileLock(shared / f"{family}.lock"):
        if not (model := shared / f"{family}.model").exists():
            soften_attention(make_model(tmp_path / "model", family, **FAMILIES[family]), family)
            shutil.copytree(tmp_path / "model", model)
    config = example_of("qat", assets) | {"model": str(model), "train.steps": 2, "train.save_every": 0}
    dtype = "bf16" if "bf16" in backend.capabilities.fast_dtypes else "fp32"
    config |= {"data.max_seq_len": 32, "data.max_eval_tokens": 32}
    check_recipe(backend, "qat", config, [dtype], shared / family, tmp_path)


def soften_attention(folder, family):
    """Gemma 4 leaves the scale of its scores to its norms. Untrained, they are too sharp for bf16."""
    if family == "gemma4":
        weights = load_file(path := f"{folder}/model.safetensors")
        softer = {key: x * len(x) ** -0.5 for key, x in weights.items() if key.endswith("q_norm.weight")}
        save_file({key: x.clone() for key, x in (weights | softer).items()}, path, {"format": "pt"})


def check_recipe(backend, name, config, dtypes, shared, tmp_path):
    recipe, config = find_recipe(name), config | {"dtype": "fp32"}
    settings = load_config(recipe.config, config)
    quant = settings.quant
    if hasattr(settings, "train") and getattr(quant, "scheme", None):
        # In calibration one flipped code moves all later ones, so training would not start from the
        # reference's model. The recipes that do not train hold calibration, by its perplexity.
        config |= {"quant.init": "rtn"}
    elif getattr(quant, "scheme", None) and quant.init != "rtn":
        config |= {"quant.calibration_tokens": quant.calibration_tokens or 192}  # simulated kernels are slow
    for dtype in dtypes:
        try:
            result = outcome(name, backend.name, config | {"dtype": dtype}, tmp_path / dtype)
        except hwqat.UserError:
            if refusal := refusal_of(name, backend.name, config | {"dtype": dtype}, tmp_path / "plan"):
                pytest.skip(refusal)
            raise
        assert all(map(math.isfinite, result["figures"].values())), f"not finite, in {dtype}: {result}"
        expected = on_the_cpu(name, config, shared)
        assert expected["figures"] or expected["text"], "the example gives nothing to compare"
        assert not [note for note in result["notes"] if "self-check" in note]
        scheme = expected["plan"].get("scheme", "")
        tolerance = EXACT if dtype == "fp32" and "a8" not in scheme else ROUNDED
        drifts = scheme and "loss at step 1" in expected["figures"]
        assert result["figures"].keys() == expected["figures"].keys()
        for figure, value in expected["figures"].items():
            allowed = DRIFTED if drifts and not figure.endswith("step 1") else tolerance
            assert result["figures"][figure] == pytest.approx(value, rel=allowed), f"{figure}, in {dtype}"
        assert result["text"] == expected["text"]
        if isinstance(settings, TrainingConfig):
            assert_same_update(tmp_path / dtype, shared / name, shared / f"{name}.still")
