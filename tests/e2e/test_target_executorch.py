"""`target=executorch`, with ExecuTorch's runtime and its LLM runner as the judges."""

from importlib.util import find_spec

import pytest
import torch

import hwqat
from hwqat.targets.probe import Probe
from hwqat.testing import make_model
from shortcuts import load_for_inference

pytestmark = [
    pytest.mark.runtimes,
    pytest.mark.skipif(not find_spec("executorch"), reason="executorch is not installed"),
]
QUICK = "target=executorch", "quant.scheme=w4a8", "quant.init=rtn", "data.eval=null"


def gap(made):
    """The greatest KL of the file's predictions, through its cache, from those of the run's model."""
    from hwqat.targets.executorch.runtime import predict

    ids = torch.randint(320, (24,), generator=torch.Generator().manual_seed(0))
    found = predict(made.folder / "model.pte", Probe([], "", [], ids, list(range(5, 24)), []))
    ours = load_for_inference(made.model, native=False).module(ids[None]).logits[0, 5:]
    return (ours.softmax(-1) * (ours.log_softmax(-1) - found.log_probabilities)).sum(-1).max()


def test_the_llm_runner_writes_the_trained_models_text_from_one_copy_of_the_table(run, tmp_path):
    from executorch.extension.llm.runner import GenerationConfig, TextLLMRunner

    source = make_model(tmp_path / "source", num_hidden_layers=1, initializer_range=0.3)
    short = "objective=labels", "train.save_every=0", "quant.calibration_tokens=256"
    made = run("qat", f"model={source}", "target=executorch", *short)
    file, loaded = made.folder / "model.pte", load_for_inference(made.model, native=False)
    assert made.report.target.checked_by.startswith("ExecuTorch")
    assert file.read_bytes().count(loaded.module.lm_head.quantized.codes.numpy().tobytes()) == 1
    assert gap(made) < 1e-3
    # The runner raises on a token that is part of a character, which a random model may write.
    texts = (
        (prompt, run("generate", f"model={made.model}", f"prompt={prompt}", "chat=false").report.text)
        for prompt in (
            f"the {one} {verb}" for one in ("cat", "dog", "bird", "fox") for verb in ("sees", "has", "is")
        )
    )
    prompt, ours = next(pair for pair in texts if pair[1].strip() and pair[1].isascii())
    pieces, runner = [], TextLLMRunner(str(file), f"{made.model}/tokenizer.json")
    runner.generate(prompt, GenerationConfig(max_new_tokens=4, temperature=0, echo=False), pieces.append)
    assert "".join(pieces) == ours


def test_a_window_a_scaled_4_bit_table_and_mixed_layers_compute_what_hwqat_does(run, tmp_path):
    shape = {"num_hidden_layers": 1, "head_dim": 16, "sliding_window": 8}
    source = make_model(tmp_path / "source", "gemma3_text", torch.bfloat16, **shape)
    mixed = "quant.embedding=int4", "quant.layers=down_proj=w8a16", "quant.skip=[q_proj,k_proj,up_proj]"
    assert gap(run("quantize", f"model={source}", *QUICK, *mixed)) < 1e-3


@pytest.mark.parametrize("family", ["granite", "llama", "mistral", "phi3", "qwen2", "qwen3", "smollm3"])
def test_each_family_decodes_through_the_cache_as_it_does_without(tmp_path, family):
    from hwqat.sources.source import ModelSource
    from hwqat.targets.executorch.decoder import CachedDecoder
    from hwqat.targets.saving import read_weights

    window = {"sliding_window": 4} if family in ("mistral", "phi3") else {}
    source, ids = ModelSource(make_model(tmp_path, family, **window)), torch.arange(2, 12)[None]
    decoder = CachedDecoder(read_weights(source), 16)
    with torch.no_grad():
        found = [decoder(ids[:, a:b], torch.tensor([a])) for a, b in ((0, 6), (6, 9), (9, 10))]
        expected = source.load_with_transformers()(ids).logits[0, [5, 8, 9]]
    torch.testing.assert_close(torch.cat(found), expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("quant.scheme=w8a8", "cannot run w8a8. It runs w4a8, w4a16, w8a16"),
        ("quant.symmetric=false", "cannot run w4a8-asym"),
        ("quant.group_size=16", "multiple of 32"),
        ("quant.positive_scales=false", "needs quant.positive_scales=true"),
    ],
)
def test_what_xnnpack_cannot_run_is_refused_in_the_plan(run, setting, message):
    with pytest.raises(hwqat.UserError, match=message):
        run("quantize", *QUICK, setting, dry_run=True)


def test_another_family_is_refused_in_the_plan(run, tmp_path):
    with pytest.raises(hwqat.UserError, match=r"llama.*not olmo2"):
        run("quantize", f"model={make_model(tmp_path / 'source', 'olmo2')}", *QUICK, dry_run=True)


def test_negative_scales_are_refused_with_the_way_out(run, tmp_path):
    made = run("quantize", "quant.scheme=w4a8", "quant.calibration_tokens=256")
    with pytest.raises(hwqat.UserError, match=r"negative scales.*target=executorch"):
        hwqat.export(made.model, "executorch", tmp_path / "model.pte")
    assert not (tmp_path / "model.pte").exists()
