"""KL of nvfp4-w4a4 models and of FP8 caches, by hwqat and by llm-compressor, on the same tokens.

Both sides are measured alike: a folder's tensors are put into the float model, which then computes in fp32
with vLLM's rounding of activations. A cache is measured alone, on the float weights. Folders in --out stay.
"""

import argparse
import json
import os
import subprocess
import sys
from collections.abc import Callable, Iterator
from functools import cache, partial
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import torch
from compressed_tensors.compressors.nvfp4.helpers import unpack_fp4_from_uint8
from quality import run_context
from safetensors.torch import load_file
from torch import Tensor, nn

from hwqat.calibration.batches import calibration_batches
from hwqat.config.schema import TrainData
from hwqat.grids.layout import WeightLayout
from hwqat.grids.schemes import make_scheme
from hwqat.kernels.device import DeviceContext
from hwqat.kernels.reference import token_kl
from hwqat.layers.cache_rounding import CacheRounding
from hwqat.layers.fused import use_kernels
from hwqat.sources.source import ModelSource

FP4, CACHE = "quant.scheme=nvfp4-w4a4", "quant.scheme=w8a16 quant.kv_cache=fp8"
OURS = {
    "hwqat": f"quantize {FP4}",
    "hwqat-qat": f"qat {FP4} objective=distill train.steps=60",
    "hwqat-cache": f"quantize {CACHE}",
}
CONTEXT, CACHE_CONTEXT = 512, 2048


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", help="to calibrate on, such as WikiText-2's validation split")
    parser.add_argument("held_out", help="to measure on, such as WikiText-2's test split")
    parser.add_argument("ways", nargs="+", help=f"{', '.join(OURS)}, or recipes of llm_compressor_fp4.py")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--peers", help="the Python of an environment with llmcompressor")
    parser.add_argument("--calibration-tokens", type=int, default=8192)
    parser.add_argument("--tokens", type=int, default=4096, help="to score in each text")
    parser.add_argument("--out", type=Path, default=Path("outputs/fp4"))
    return parser.parse_args()


def make(way: str, given: argparse.Namespace, source: ModelSource) -> tuple[Path, float]:
    """Return the way's model, and the CPU seconds that making it took if it was not there."""
    folder, before = given.out / f"{Path(given.model).name}-{way}", os.times()
    if not folder.exists() and way in OURS:
        data = f"data.train={given.text}", f"data.eval={given.held_out}", "data.max_eval_tokens=1024"
        rest = f"model={given.model}", f"quant.calibration_tokens={given.calibration_tokens}"
        command = [
            "hwqat",
            "run",
            *OURS[way].split(),
            *data,
            *rest,
            "report_samples=0",
            f"output_dir={folder}",
        ]
        subprocess.run([sys.executable, "-m", *command], check=True)
    elif not folder.exists():
        splits = run_context("cpu", "fp32").open_data(
            TrainData(train=given.text, eval=given.held_out), source
        )
        batches = calibration_batches(splits.calibration, given.calibration_tokens, source.context_length)
        given.out.mkdir(parents=True, exist_ok=True)
        (ids := given.out / "ids.json").write_text(
            json.dumps([r for x in batches for r in x["input_ids"].tolist()])
        )
        script = Path(__file__).with_name("llm_compressor_fp4.py")
        subprocess.run([given.peers, script, given.model, ids, way, folder], check=True)
    seconds = sum(os.times()[2:4]) - sum(before[2:4])
    return folder / "model" if (folder / "model").is_dir() else folder, seconds


class Rounded(nn.Module):
    def __init__(self, rounding: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self.forward = rounding


def put_in(model: Any, tensors: dict[str, Tensor], context: DeviceContext) -> None:
    """Give the float model an NVFP4 folder's weights, and its rounding of their inputs."""
    model.load_state_dict(tensors, strict=False)  # the norms, which smoothing changes
    for name in (key.removesuffix(".weight_packed") for key in tensors if key.endswith(".weight_packed")):
        layer = model.get_submodule(name)
        codes = unpack_fp4_from_uint8(tensors[f"{name}.weight_packed"], *layer.weight.shape).float()
        scales = tensors[f"{name}.weight_scale"].float() / tensors[f"{name}.weight_global_scale"]
        layer.weight.copy_(codes * scales.repeat_interleave(16, 1))
        kernels = context.kernels.for_layer(make_scheme("nvfp4-w4a4"), WeightLayout(layer.weight.shape))
        rounding = partial(kernels.round_straight_through, scale=tensors[f"{name}.input_global_scale"])
        model.set_submodule(name, nn.Sequential(Rounded(rounding), layer))


def put_in_cache(model: Any, tensors: dict[str, Tensor], context: DeviceContext) -> None:
    for name in (key.removesuffix(".k_scale") for key in tensors if key.endswith(".k_scale")):
        scales = torch.stack([tensors[f"{name}.{part}_scale"].float().flatten() for part in "kv"])
        attention, heads = model.get_submodule(name), model.config.num_key_value_heads
        CacheRounding(attention, scales.expand(2, heads), attention.head_dim, context.kernels)


@torch.no_grad()
def main() -> None:
    given = parse_arguments()
    source, context = ModelSource(given.model), run_context("cpu", "fp32").context
    made = {way: make(way, given, source) for way in given.ways}
    texts = Path(given.held_out).read_text(encoding="utf-8"), "\n".join(topics.values())
    streams = [torch.tensor(source.tokenizer(text, verbose=False).input_ids) for text in texts]

    @cache
    def exact(length: int) -> list[Tensor]:
        return list(predict(length, lambda _: None))

    def predict(length: int, change: Callable[[Any], None]) -> Iterator[Tensor]:
        change(model := source.load_with_transformers(torch.float32))
        use_kernels(model, context)
        count = given.tokens // length
        rows = (ids[at * len(ids) // count :][None, :length] for ids in streams for at in range(count))
        return (model(row, use_cache=False).logits[0].log_softmax(-1) for row in rows)

    print("| | CPU seconds | KL, held out | KL, Python's language reference |\n|---|---|---|---|")
    for way, (folder, seconds) in made.items():
        length, change = (CACHE_CONTEXT, put_in_cache) if "cache" in way else (CONTEXT, put_in)
        found = predict(
            length, partial(change, tensors=load_file(folder / "model.safetensors"), context=context)
        )
        kl = torch.stack([token_kl(*pair).mean() for pair in zip(exact(length), found, strict=True)])
        cells = " | ".join(f"{one.mean():.4g}" for one in kl.chunk(2))
        print(f"| {way} | {f'{seconds:.0f}' if seconds else ''} | {cells} |", flush=True)


if __name__ == "__main__":
    main()
